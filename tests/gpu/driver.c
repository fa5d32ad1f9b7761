// A stand-in for libcuda under Triton's own launcher. It loads nothing, and reports each launch.
#include <stddef.h>

void (*on_launch)(const void* config, void* function, void** parameters);
static size_t functions;

#define SUCCEEDS(name) \
  int name() { return 0; }
#define ANSWERS(name, type, value) \
  int name(type* out) { return *out = (type)(value), 0; }

int cuLaunchKernelEx(const void* config, void* function, void** parameters) {
  on_launch(config, function, parameters);
  return 0;
}
int cuPointerGetAttribute(size_t* out, int attribute, size_t address) { return *out = address, 0; }

ANSWERS(cuCtxGetCurrent, size_t, 1)
ANSWERS(cuModuleLoadData, size_t, 1)
ANSWERS(cuModuleGetFunction, size_t, ++functions)
ANSWERS(cuDeviceGetAttribute, int, 227 << 10)
ANSWERS(cuFuncGetAttribute, int, 1024)
ANSWERS(cuDriverGetVersion, int, 12080)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDeviceGetCount)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)
