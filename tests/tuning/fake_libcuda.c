/* As much of the CUDA driver as Triton needs to load and launch a kernel. Launches go to a callback. */
#include <cuda.h>
#include <stdint.h>
#include <string.h>

void (*on_launch)(unsigned grid, unsigned threads, unsigned shared, void *stream, void **parameters);

CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = 0; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = 13020; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = (CUmodule)1; return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) { *f = (CUfunction)1; return 0; }
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) { return 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) { return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 232448 : 1;
  return 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction f) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return 0;
}

/* Keeps its arguments, so that two descriptors are equal just if they were asked for alike. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *block,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  uint64_t words[16] = {(uint64_t)address, type, swizzle, fill};
  for (unsigned i = 0; i < rank && i < 4; i++) {
    words[4 + i] = shape[i];
    words[8 + i] = i + 1 < rank ? strides[i] : 0;
    words[12 + i] = block[i];
  }
  memcpy(map, words, sizeof words);
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **parameters, void **extra) {
  on_launch(config->gridDimX, config->blockDimX, config->sharedMemBytes, config->hStream, parameters);
  return 0;
}
