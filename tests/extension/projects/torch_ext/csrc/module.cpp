// It includes little of torch, which keeps it quick to compile.
#include <Python.h>
#include <c10/cuda/CUDAFunctions.h>
#include <cublas_v2.h>

#include <iostream>
#include <sstream>

#ifdef REMOVED_API
namespace c10 {
void removed_long_ago();
}
#endif

static PyObject* describe(PyObject*, PyObject*) {
#ifdef REMOVED_API
  c10::removed_long_ago();
#endif
  std::ostringstream text;
  try {
    TORCH_CHECK(false, "thrown in torch");
  } catch (const c10::Error& error) {
    text << "sm" << GPU << ", " << error.what_without_backtrace();
  }
  return PyUnicode_FromString(text.str().c_str());
}

static PyMethodDef methods[] = {{"describe", describe, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
