/* A stand-in for NVIDIA's libcuda, whose GPUs are made up and whose threads run in turn on the CPU.
 *
 * DRIVER_GPUS has a letter for each card, of which its UUID is made. DRIVER_VERSION,
 * DRIVER_CAPABILITY and DRIVER_INIT are what the calls report. */
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

typedef void Thread(void **parameters, unsigned block, unsigned size, unsigned thread);

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_PTX = 218, NOT_FOUND = 500 };

Thread *(*compile)(const char *ptx);
int launches, launch_status;
static int is_started, the_stream;

static int setting(const char *name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}
static const char *cards(void) { return getenv("DRIVER_GPUS") ? getenv("DRIVER_GPUS") : "a"; }
static int answer(int *place, int value) { return *place = value, is_started ? 0 : NOT_INITIALIZED; }

int cuInit(unsigned flags) {
  int status = flags ? INVALID_VALUE : setting("DRIVER_INIT", *cards() ? 0 : NO_DEVICE);
  is_started = !status;
  return status;
}
int cuDriverGetVersion(int *version) { return *version = setting("DRIVER_VERSION", 13000), 0; }
int cuDeviceGetCount(int *count) { return answer(count, strlen(cards())); }
int cuDeviceGet(int *device, int number) { return answer(device, 70 + number); }
int cuDeviceGetName(char *name, int size, int device) { return strncpy(name, "Stand-in", size), 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, cards()[device - 70], 16), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = (size_t)16 << 30, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int capability = setting("DRIVER_CAPABILITY", 90);
  if (attribute != 75 && attribute != 76) return INVALID_VALUE;
  return answer(value, attribute == 75 ? capability / 10 : capability % 10);
}
int cuGetErrorName(int status, const char **name) {
  *name = status == 701   ? "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"
          : status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
                          : NULL;
  return *name ? 0 : INVALID_VALUE;
}

int cuLibraryLoadData(void **library, const void *ptx, void *options, void **values, unsigned n,
                      void *library_options, void **library_values, unsigned library_n) {
  if (!is_started) return NOT_INITIALIZED;
  if (n || library_n) return INVALID_VALUE;
  return (*library = compile(ptx)) ? 0 : INVALID_PTX;
}
int cuLibraryGetKernel(void **kernel, void *library, const char *name) {
  return strcmp(name, "kernel") ? NOT_FOUND : (*kernel = library, 0);
}
int cuLaunchKernel(Thread *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned size,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream,
                   void **parameters, void **extra) {
  int is_flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  if (!is_flat || !blocks || !size || size > 1024 || shared || extra || stream != &the_stream)
    return INVALID_VALUE;
  if (launch_status) return launch_status;
  launches++;
  for (unsigned block = blocks; block--;) /* A GPU promises no order. */
    for (unsigned thread = 0; thread < size; thread++) kernel(parameters, block, size, thread);
  return 0;
}

/* XLA's CPU has no streams, so a handler for CUDA is called with a frame that knows one. */
static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) {
  if (args->struct_size >= XLA_FFI_Stream_Get_Args_STRUCT_SIZE && !args->extension_start &&
      args->ctx == (XLA_FFI_ExecutionContext *)&the_stream)
    args->stream = &the_stream;
  return NULL;
}
XLA_FFI_Error *call_with_stream(XLA_FFI_Handler *handler, XLA_FFI_CallFrame *given) {
  if (!given->api) return handler(given); /* XLA only asks for its version. */
  XLA_FFI_Api api = *given->api;
  XLA_FFI_CallFrame frame = *given;
  api.XLA_FFI_Stream_Get = get_stream;
  frame.api = &api, frame.ctx = (XLA_FFI_ExecutionContext *)&the_stream;
  return handler(&frame);
}
