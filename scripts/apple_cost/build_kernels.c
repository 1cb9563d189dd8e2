// Has OpenCL build the kernel `entry` of each SPIR-V file. Nothing runs; Mesa prints the code.
#include <stdint.h>
#include <stdio.h>

int clGetPlatformIDs(unsigned, void**, unsigned*);
int clGetDeviceIDs(void*, uint64_t, unsigned, void**, unsigned*);
void* clCreateContext(void*, unsigned, void**, void*, void*, int*);
void* clCreateProgramWithIL(void*, const void*, size_t, int*);
int clBuildProgram(void*, unsigned, void**, const char*, void*, void*);
int clGetProgramBuildInfo(void*, void*, unsigned, size_t, void*, size_t*);
void* clCreateKernel(void*, const char*, int*);

enum { DEVICE_TYPE_GPU = 4, PROGRAM_BUILD_LOG = 0x1183 };

static char spirv[1 << 24], build_log[1 << 16];

static int fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

static int build(void* context, void* device, const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file) return fail("the file cannot be opened");
  const size_t size = fread(spirv, 1, sizeof spirv, file);
  fclose(file);

  int error;
  void* program = clCreateProgramWithIL(context, spirv, size, &error);
  if (error || clBuildProgram(program, 1, &device, "", NULL, NULL)) {
    clGetProgramBuildInfo(program, device, PROGRAM_BUILD_LOG, sizeof build_log, build_log, NULL);
    return fail(build_log);
  }
  clCreateKernel(program, "entry", &error);
  return error ? fail("no kernel was made") : 0;
}

int main(int count, char** paths) {
  // Mesa prints to both streams, which must stay in order.
  setvbuf(stdout, NULL, _IOLBF, 0);
  void *platform, *device;
  if (clGetPlatformIDs(1, &platform, NULL) ||
      clGetDeviceIDs(platform, DEVICE_TYPE_GPU, 1, &device, NULL)) {
    return fail("Mesa offers no Apple GPU");
  }
  void* context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  for (int i = 1; i < count; ++i) {
    printf("\nBuilding %s\n", paths[i]);
    if (build(context, device, paths[i])) return 1;
  }
  return 0;
}
