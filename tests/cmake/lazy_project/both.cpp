// Compiled into both libraries, where the one name must not clash.
#include "heavy.h"

int factor() { return 2; }
