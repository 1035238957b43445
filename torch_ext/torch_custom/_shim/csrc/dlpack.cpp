// DLPack's C exchange API. PyTorch's table would hand out our made-up addresses, so this one wraps it.
// Other devices' tensors pass through without Python. _patches/pytorch/dlpack.py handles ours, as it does capsules.
#include <ATen/dlpack.h>

#include "shim.h"

extern "C" {  // from the running interpreter, so that its headers need not be installed
struct _object;
extern _object* PyExc_BufferError;
void PyErr_SetString(_object* type, const char* text);
}

namespace shim::dlpack {
namespace {

DLPackExchangeAPI theirs, ours;

void prepare_export(DLTensor& tensor) {
  if (tensor.device.device_type == kDLExtDev || (tensor.device.device_type == kDLCPU && is_pinned(tensor.data))) {
    call_python("prepare_dlpack_export", {reinterpret_cast<int64_t>(&tensor)});
  }
}

// The API's functions return -1 and report the error, since their callers may be C.
template <typename Action, typename Report>
int status_of(Action action, Report report) {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    report(error.what());
    return -1;
  }
}

void set_python_error(const char* text) { PyErr_SetString(PyExc_BufferError, text); }

template <typename Report>
int prepare_managed(DLManagedTensorVersioned* managed, Report report) {
  return status_of([&] { prepare_export(managed->dl_tensor); },
                   [&](const char* text) { managed->deleter(managed), report(text); });
}

int allocate(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
             void (*set_error)(void*, const char*, const char*)) {
  DLTensor wanted = *prototype;
  if (wanted.device.device_type == kDLOpenCL) wanted.device.device_type = kDLExtDev;
  if (const int status = theirs.managed_tensor_allocator(&wanted, out, context, set_error)) return status;
  return prepare_managed(*out, [&](const char* text) { set_error(context, "BufferError", text); });
}

int export_managed(void* object, DLManagedTensorVersioned** out) {
  if (const int status = theirs.managed_tensor_from_py_object_no_sync(object, out)) return status;
  return prepare_managed(*out, set_python_error);
}

int export_borrowed(void* object, DLTensor* out) {
  if (const int status = theirs.dltensor_from_py_object_no_sync(object, out)) return status;
  return status_of([&] { prepare_export(*out); }, set_python_error);
}

int import_managed(DLManagedTensorVersioned* managed, void** object) {
  if (managed->dl_tensor.device.device_type != kDLOpenCL) return theirs.managed_tensor_to_py_object_no_sync(managed, object);
  const auto consume = [&] {
    *object = reinterpret_cast<void*>(call_python("import_from_dlpack", {reinterpret_cast<int64_t>(managed)})[0].toInt());
  };
  return status_of(consume, set_python_error);
}

}  // namespace

SHIM_EXPORT DLPackExchangeAPI* custom_wrap_dlpack_api(const DLPackExchangeAPI* table) {
  ours = theirs = *table;
  ours.managed_tensor_allocator = allocate;
  ours.managed_tensor_from_py_object_no_sync = export_managed;
  ours.managed_tensor_to_py_object_no_sync = import_managed;
  if (theirs.dltensor_from_py_object_no_sync) ours.dltensor_from_py_object_no_sync = export_borrowed;
  return &ours;
}

}  // namespace shim::dlpack
