// A stand-in for libnvidia-ml.so.1, with the layouts of nvml.h. It has two GPUs, whose minor
// numbers are the reverse of their indexes, and answers from the files in $NVML_STATE:
//
//   uses      lines of DEVICE LIST PID BYTES PERCENT, where LIST is c, g or m; BYTES -1 is "unavailable"
//   error     a return code for every query of use, or -1 to hang
//   used      the bytes in use on each device, whatever the lists say
//   lost      if present, GPU 1 has fallen off the bus
//   mig       if present, the GPUs are partitioned
//   caps      if present, the driver has hard limits, and notes each one there

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

struct process { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; };
struct sample { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct limits { const char *cgroup; unsigned long long soft, hard; };
struct use { unsigned device; char list; unsigned pid; long long bytes; unsigned percent; };

static unsigned indexes[] = { 0, 1 };
static unsigned long long caps[2];

static FILE *state(const char *name, const char *mode)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("NVML_STATE"), name);
    return fopen(path, mode);
}

static bool present(const char *name)
{
    FILE *file = state(name, "r");
    return file && !fclose(file);
}

static int failure(void)
{
    int code = SUCCESS;
    FILE *file = state("error", "r");
    if (file && fscanf(file, "%d", &code) == 1 && code < 0)
        pause();
    if (file)
        fclose(file);
    return code;
}

// Reads the next use of a device, and closes the file after the last.
static bool next(FILE *file, unsigned device, struct use *use)
{
    while (file && fscanf(file, "%u %c %u %lld %u", &use->device, &use->list, &use->pid, &use->bytes, &use->percent) == 5)
        if (use->device == device)
            return true;
    if (file)
        fclose(file);
    return false;
}

static int processes(unsigned *device, char list, unsigned *count, struct process *out)
{
    unsigned room = *count;
    struct use use;
    if (failure())
        return failure();
    *count = 0;
    for (FILE *file = state("uses", "r"); next(file, *device, &use);)
        if (use.list == list && ++*count <= room)
            out[*count - 1] = (struct process){ use.pid, use.bytes, -1u, -1u };
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

// A process that is frozen or held by a tracer gives the GPU no work.
static bool is_paused(unsigned pid)
{
    char path[64], text[256] = "";
    for (int file = 0; file < 2; file++) {
        snprintf(path, sizeof path, file ? "/proc/%u/wchan" : "/proc/%u/stat", pid);
        FILE *opened = fopen(path, "r");
        if (!opened)
            return false;
        bool read = fgets(text, sizeof text, opened);
        fclose(opened);
        if (read && (file ? strstr(text, "freezer") || strstr(text, "get_signal") : strstr(text, ") t ") != NULL))
            return true;
    }
    return false;
}

int nvmlDeviceGetProcessUtilization(unsigned *device, struct sample *out, unsigned *count, unsigned long long since)
{
    unsigned room = out ? *count : 0, found = 0;
    struct use use;
    struct timeval now;
    if (failure())
        return failure();
    gettimeofday(&now, NULL);
    unsigned long long time = now.tv_sec * 1000000ull + now.tv_usec;
    for (FILE *file = state("uses", "r"); next(file, *device, &use);)
        if (time > since && use.percent && !is_paused(use.pid) && ++found <= room)
            out[found - 1] = (struct sample){ .pid = use.pid, .time = time, .sm = use.percent };
    *count = found;
    return !found ? NOT_FOUND : found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(unsigned *device, struct memory *memory)
{
    FILE *file = state("used", "r");
    (void)device;
    if (!file || fscanf(file, "%llu", &memory->used) != 1)
        memory->used = 0;
    return file ? fclose(file) : SUCCESS;
}

int nvmlDeviceSetMemoryLimits_v1(unsigned *device, struct limits *limits)
{
    FILE *file = present("caps") ? state("caps", "a") : NULL;
    if (!file)
        return NOT_SUPPORTED;
    fprintf(file, "%u %llu %llu %s\n", *device, limits->soft, limits->hard, limits->cgroup);
    caps[*device] = limits->hard;
    return fclose(file);
}

int nvmlDeviceGetMemoryLimits_v1(unsigned *device, struct limits *limits) { limits->hard = caps[*device]; return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **device) { *device = &indexes[index % 2]; return index < 2 ? SUCCESS : INVALID_ARGUMENT; }
int nvmlDeviceGetMinorNumber(unsigned *device, unsigned *minor) { *minor = 1 - *device; return *device && present("lost") ? GPU_IS_LOST : SUCCESS; }
int nvmlDeviceGetUUID(unsigned *device, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-0a1b2c3d-0000-1111-2222-33334444555%u", *device); return SUCCESS; }
int nvmlDeviceGetMigMode(unsigned *device, unsigned *current, unsigned *pending) { (void)device; *current = *pending = present("mig"); return SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses_v3(unsigned *device, unsigned *count, struct process *out) { return processes(device, 'c', count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(unsigned *device, unsigned *count, struct process *out) { return processes(device, 'g', count, out); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(unsigned *device, unsigned *count, struct process *out) { return processes(device, 'm', count, out); }
