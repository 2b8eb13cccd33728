"""An extension as people write them. The tests build it as usual, and port it."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

FLAGS = {"cxx": ["-O0", "-g0", "-fopenmp"]}

setup(
    name="sample",
    version="1.2+torch99",
    packages=["sample"],
    install_requires=["torch==2.4.*", "packaging"],
    ext_modules=[
        CppExtension(
            "sample._C",
            ["csrc/bound.cpp", "csrc/operators.cpp"],
            define_macros=[("GREETING", '"two words"')],
            extra_compile_args=FLAGS,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
