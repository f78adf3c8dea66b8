#include "ops/module.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "core/answer.h"

PyObject* create_module() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "mock", {}, 0, {}, {}, {}, {}, {}};
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", kernel_answer());
  PyModule_AddIntConstant(module, "float32", aoti_torch_dtype_float32());  // needs libtorch
  return module;
}
