"""The operators of torch that `enable()` stands in for."""

from . import attention, products, solvers

ROUTES = (*attention.ROUTES, *products.ROUTES, *solvers.ROUTES)
