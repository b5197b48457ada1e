#include "record/python.h"

#include <dlfcn.h>

namespace oomless::record::python {
namespace {

PyObject* agent = nullptr;

}  // namespace

Api api;

const char* load_api() {
#define OOMLESS_LOAD(name, ...)                                                  \
  api.name = reinterpret_cast<decltype(api.name)>(::dlsym(RTLD_DEFAULT, #name)); \
  if (!api.name) return #name;
  OOMLESS_PYTHON_API(OOMLESS_LOAD)
#undef OOMLESS_LOAD
  return nullptr;
}

std::string_view Object::text() const {
  ssize_t size = 0;
  const char* letters = object_ ? api.PyUnicode_AsUTF8AndSize(object_, &size) : "";
  if (letters) return {letters, static_cast<std::size_t>(size)};
  api.PyErr_Clear();
  return {};
}

Object from_agent(const char* name) { return Object::borrow(api.PyDict_GetItemString(agent, name)); }

void set_agent(const Object& dictionary) { agent = Object(dictionary).release(); }

}  // namespace oomless::record::python
