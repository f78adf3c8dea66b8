#include "ops/module.h"

PyMODINIT_FUNC PyInit__cuda() { return create_module(); }
