// The part of Python's stable ABI that the recorder uses. It is looked up in the running interpreter, so one build
// serves every Python. Everything here needs the GIL.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string_view>
#include <utility>

namespace oomless::record::python {

struct PyObject;

struct MethodDefinition {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* arguments, PyObject* keywords);
  int flags = 3;  // METH_VARARGS | METH_KEYWORDS
  const char* documentation = nullptr;
};

// clang-format off
#define OOMLESS_PYTHON_API(X) \
  X(Py_IncRef, void(PyObject*)) \
  X(Py_DecRef, void(PyObject*)) \
  X(PyObject_GetAttr, PyObject*(PyObject*, PyObject*)) \
  X(PyObject_Call, PyObject*(PyObject*, PyObject*, PyObject*)) \
  X(PyObject_CallFunctionObjArgs, PyObject*(PyObject*, ...)) \
  X(PyObject_Type, PyObject*(PyObject*)) \
  X(PyObject_IsTrue, int(PyObject*)) \
  X(PyType_IsSubtype, int(PyObject*, PyObject*)) \
  X(PySequence_Size, ssize_t(PyObject*)) \
  X(PySequence_GetItem, PyObject*(PyObject*, ssize_t)) \
  X(PyTuple_New, PyObject*(ssize_t)) \
  X(PyTuple_SetItem, int(PyObject*, ssize_t, PyObject*)) \
  X(PyDict_Next, int(PyObject*, ssize_t*, PyObject**, PyObject**)) \
  X(PyDict_GetItemString, PyObject*(PyObject*, const char*)) \
  X(PyDict_SetItemString, int(PyObject*, const char*, PyObject*)) \
  X(PyLong_AsUnsignedLongLongMask, unsigned long long(PyObject*)) \
  X(PyLong_FromLongLong, PyObject*(long long)) \
  X(PyFloat_AsDouble, double(PyObject*)) \
  X(PyUnicode_AsUTF8AndSize, const char*(PyObject*, ssize_t*)) \
  X(PyUnicode_InternFromString, PyObject*(const char*)) \
  X(PyCFunction_NewEx, PyObject*(MethodDefinition*, PyObject*, PyObject*)) \
  X(PyErr_Clear, void()) \
  X(PyErr_Fetch, void(PyObject**, PyObject**, PyObject**)) \
  X(PyErr_Restore, void(PyObject*, PyObject*, PyObject*)) \
  X(PyEval_GetFrame, PyObject*()) \
  X(PyGILState_Ensure, int()) \
  X(PyGILState_Release, void(int)) \
  X(PyEval_SaveThread, void*()) \
  X(_Py_NoneStruct, PyObject) \
  X(PyLong_Type, PyObject) \
  X(PyFloat_Type, PyObject) \
  X(PyComplex_Type, PyObject) \
  X(PyTuple_Type, PyObject) \
  X(PyList_Type, PyObject) \
  X(PyDict_Type, PyObject)
// clang-format on

struct Api {
#define OOMLESS_DECLARE(name, ...) std::add_pointer_t<__VA_ARGS__> name = nullptr;
  OOMLESS_PYTHON_API(OOMLESS_DECLARE)
#undef OOMLESS_DECLARE
};

extern Api api;
// The name of the first symbol that is missing, or null.
const char* load_api();

// An owned reference. Null stands for a Python exception, and every operation on null gives null.
class Object {
 public:
  Object() = default;
  static Object steal(PyObject* object) { return Object(object); }
  static Object borrow(PyObject* object) {
    api.Py_IncRef(object);
    return Object(object);
  }
  static Object none() { return borrow(api._Py_NoneStruct); }
  static Object number(std::int64_t value) { return steal(api.PyLong_FromLongLong(value)); }
  static Object tuple(std::size_t size) { return steal(api.PyTuple_New(static_cast<ssize_t>(size))); }

  Object(const Object& other) : object_(other.object_) { api.Py_IncRef(object_); }
  Object(Object&& other) noexcept : object_(other.release()) {}
  Object& operator=(Object other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Object() {
    if (object_) api.Py_DecRef(object_);
  }

  explicit operator bool() const { return object_ != nullptr; }
  [[nodiscard]] PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

  [[nodiscard]] Object attribute(PyObject* name) const {
    return object_ ? steal(api.PyObject_GetAttr(object_, name)) : Object();
  }
  template <class... Arguments>
  Object operator()(const Arguments&... arguments) const {
    if (!object_ || (!arguments || ...)) return {};
    return steal(api.PyObject_CallFunctionObjArgs(object_, arguments.get()..., nullptr));
  }
  [[nodiscard]] std::size_t size() const { return object_ ? api.PySequence_Size(object_) : 0; }
  Object operator[](std::size_t index) const {
    return object_ ? steal(api.PySequence_GetItem(object_, static_cast<ssize_t>(index))) : Object();
  }
  void put(std::size_t index, Object item) const {
    api.PyTuple_SetItem(object_, static_cast<ssize_t>(index), item.release());
  }
  // Calls `action(key, value)` for each item of a dictionary, which may be null.
  template <class Action>
  void for_each_item(Action action) const {
    PyObject *key = nullptr, *value = nullptr;
    for (ssize_t at = 0; object_ && api.PyDict_Next(object_, &at, &key, &value);) action(borrow(key), borrow(value));
  }

  [[nodiscard]] Object type() const { return steal(api.PyObject_Type(object_)); }
  [[nodiscard]] bool is_a(PyObject* base) const { return object_ && api.PyType_IsSubtype(type().get(), base); }
  [[nodiscard]] bool is_none() const { return object_ == api._Py_NoneStruct; }
  [[nodiscard]] bool is_sequence() const { return is_a(api.PyTuple_Type) || is_a(api.PyList_Type); }
  [[nodiscard]] bool is_true() const { return object_ && api.PyObject_IsTrue(object_) == 1; }
  [[nodiscard]] std::int64_t integer(std::int64_t otherwise = 0) const {
    return is_a(api.PyLong_Type) ? static_cast<std::int64_t>(api.PyLong_AsUnsignedLongLongMask(object_)) : otherwise;
  }
  // Valid while the object lives. Empty for what is not text.
  [[nodiscard]] std::string_view text() const;

 private:
  explicit Object(PyObject* object) : object_(object) {}
  PyObject* object_ = nullptr;
};

// A function of a tuple of arguments, as Python calls it.
template <Object (*Function)(const Object&)>
PyObject* exported(PyObject* /*self*/, PyObject* arguments, PyObject* /*keywords*/) {
  return Function(Object::borrow(arguments)).release();
}

// An interned name, made on first use.
#define OOMLESS_NAME(text)                                                                   \
  [] {                                                                                       \
    static auto* const name = oomless::record::python::api.PyUnicode_InternFromString(text); \
    return name;                                                                             \
  }()

// What the agent gave to `attach`, by name. Borrowed for good.
Object from_agent(const char* name);
void set_agent(const Object& dictionary);

}  // namespace oomless::record::python
