#include "ops/module.h"

PyMODINIT_FUNC PyInit__cpu() { return create_module(); }
