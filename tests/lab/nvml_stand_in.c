/* Stands in for libnvidia-ml.so.1 under the real pynvml. Its state is the files in $LAB_NVML, read
   at each call, so that a test or a workload can change it. What is left out is FunctionNotFound. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int setting(const char *name, int otherwise) {
  char path[4096];
  int value = otherwise;
  snprintf(path, sizeof path, "%s/%s", getenv("LAB_NVML"), name);
  FILE *file = fopen(path, "r");
  if (file) {
    if (fscanf(file, "%d", &value) != 1) value = otherwise;
    fclose(file);
  }
  return value;
}

#define INDEX(device) ((int)(size_t)(device) - 1)
#define OK NVML_SUCCESS

static nvmlReturn_t open_gpu(int index, nvmlDevice_t *device) {
  *device = (nvmlDevice_t)(size_t)(index + 1);
  return setting("lost", -1) == index ? NVML_ERROR_GPU_IS_LOST : OK;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
  return setting("init_error", OK);
}
const char *nvmlErrorString(nvmlReturn_t result) { return "stand-in error"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "580.0");
  return OK;
}
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
  *count = setting("count", 0);
  return OK;
}
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
  return open_gpu(index, device);
}
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  return open_gpu(atoi(strrchr(uuid, '-') + 1), device);
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned size) {
  snprintf(text, size, "GPU-5ca1ab1e-%d", INDEX(device));
  return OK;
}
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *text, unsigned size) {
  snprintf(text, size, setting("a100", 0) ? "NVIDIA A100-SXM4-80GB" : "NVIDIA H100 80GB HBM3");
  return OK;
}
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
  *major = setting("a100", 0) ? 8 : 9;
  *minor = 0;
  return OK;
}
nvmlReturn_t nvmlDeviceGetSerial(nvmlDevice_t device, char *text, unsigned size) {
  snprintf(text, size, "016500%d", INDEX(device));
  return OK;
}
nvmlReturn_t nvmlDeviceGetModuleId(nvmlDevice_t device, unsigned *module) {
  *module = 8 - INDEX(device);
  return OK;
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
  snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", 0x9A + INDEX(device));
  return OK;
}
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
  *current = *pending = setting("mig", -1) == INDEX(device);
  return OK;
}
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *processes) {
  *count = setting("busy", -1) == INDEX(device);
  if (*count && !processes) return NVML_ERROR_INSUFFICIENT_SIZE;
  if (*count) processes[0].pid = 4242;
  return OK;
}
nvmlReturn_t nvmlDeviceGetPcieReplayCounter(nvmlDevice_t device, unsigned *replays) {
  while (setting("hangs", -1) == INDEX(device)) sleep(1);
  *replays = setting("replays", 0);
  return OK;
}
