/* The Python package's tests compile this, with the header that PyTorch ships. */
#include "../../python/extension/dlpack.h"

#include "pins.h"

#include <ATen/dlpack.h>

PIN_VALUE(1, DLPACK_MAJOR_VERSION);
PIN_VALUE(DLPACK_CPU, kDLCPU);
PIN_VALUE(DLPACK_CUDA, kDLCUDA);
PIN_VALUE(DLPACK_PINNED, kDLCUDAHost);
PIN_VALUE(DLPACK_FLOAT, kDLFloat);
PIN_VALUE(DLPACK_BFLOAT, kDLBfloat);
PIN_VALUE(DLPACK_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
PIN_VALUE(DLPACK_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED);

PIN_SIZE(dlpack_tensor, DLTensor);
PIN_FIELD(dlpack_tensor, data, DLTensor, data);
PIN_FIELD(dlpack_tensor, device_type, DLTensor, device.device_type);
PIN_FIELD(dlpack_tensor, device, DLTensor, device.device_id);
PIN_FIELD(dlpack_tensor, rank, DLTensor, ndim);
PIN_FIELD(dlpack_tensor, type_code, DLTensor, dtype.code);
PIN_FIELD(dlpack_tensor, bits, DLTensor, dtype.bits);
PIN_FIELD(dlpack_tensor, lanes, DLTensor, dtype.lanes);
PIN_FIELD(dlpack_tensor, shape, DLTensor, shape);
PIN_FIELD(dlpack_tensor, strides, DLTensor, strides);
PIN_FIELD(dlpack_tensor, byte_offset, DLTensor, byte_offset);

/* A capsule without a version is read as its tensor. */
PIN_VALUE(0, offsetof(DLManagedTensor, dl_tensor));
PIN_FIELD(dlpack_versioned, major, DLManagedTensorVersioned, version.major);
PIN_FIELD(dlpack_versioned, flags, DLManagedTensorVersioned, flags);
PIN_FIELD(dlpack_versioned, tensor, DLManagedTensorVersioned, dl_tensor);

PIN_FIELD(dlpack_exchange, major, DLPackExchangeAPI, header.version.major);
PIN_FIELD(dlpack_exchange, view, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
PIN_FUNCTION(*((dlpack_exchange *)0)->view, (DLPackDLTensorFromPyObjectNoSync)1);
