#pragma once

#include <Python.h>

PyObject* create_module();
