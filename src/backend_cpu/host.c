#include "backend_cpu/host.h"

#include "backend_cpu/scalar.h"
#include "backend_cpu/threads.h"
#include "core/runtime/platform.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    LINE_BYTES = 1024,
    MAX_CPUS = 8192, /* the most that Linux can be built for */
    MAX_CACHES = 8,
    DEFAULT_CACHE_BYTES = 16 << 20
};

static bool read_first_line(const char *folder, const char *file, char line[LINE_BYTES])
{
    char path[2 * LINE_BYTES];
    if (snprintf(path, sizeof path, "%s/%s", folder, file) >= (int)sizeof path)
        return false;
    FILE *stream = nf_open_system_file(path);
    if (!stream)
        return false;
    const bool found = fgets(line, LINE_BYTES, stream) != NULL;
    fclose(stream);
    return found;
}

/* 0 if the file is missing or begins with something else. */
static int64_t read_number(const char *folder, const char *file)
{
    char line[LINE_BYTES];
    return read_first_line(folder, file, line) ? strtoll(line, NULL, 10) : 0;
}

/* The CPUs that one cgroup allows, rounded up. No limit is "max" in version 2, -1 in version 1. */
static int64_t quota_of(const char *folder)
{
    char line[LINE_BYTES], *rest;
    int64_t quota, period;
    if (read_first_line(folder, "cpu.max", line)) {
        quota = strtoll(line, &rest, 10);
        period = strtoll(rest, NULL, 10);
    } else {
        quota = read_number(folder, "cpu.cfs_quota_us");
        period = read_number(folder, "cpu.cfs_period_us");
    }
    return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT64_MAX;
}

/* Every ancestor's quota binds too. In a container the mount may show only the last of them. */
static int64_t quota_along(const char *mount, const char *path)
{
    char folder[2 * LINE_BYTES];
    snprintf(folder, sizeof folder, "%s%s", mount, path);
    int64_t cpus = quota_of(folder);
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = '\0';
        cpus = min_i64(cpus, quota_of(folder));
    }
    return cpus;
}

static bool lists_cpu(char *controllers)
{
    char *rest;
    for (char *name = strtok_r(controllers, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        if (strcmp(name, "cpu") == 0)
            return true;
    }
    return false;
}

static int64_t cgroup_cpus(void)
{
    FILE *stream = nf_open_system_file("/proc/self/cgroup");
    if (!stream)
        return INT64_MAX;
    int64_t cpus = INT64_MAX;
    char line[LINE_BYTES]; /* "id:controllers:path", with no controllers in version 2 */
    while (fgets(line, sizeof line, stream)) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path)
            continue;
        *path++ = '\0';
        if (*controllers == '\0')
            cpus = min_i64(cpus, quota_along("/sys/fs/cgroup", path));
        else if (lists_cpu(controllers))
            cpus = min_i64(cpus, quota_along("/sys/fs/cgroup/cpu", path));
    }
    fclose(stream);
    return cpus;
}

static int64_t allowed_cpus(void)
{
#ifdef __linux__
    cpu_set_t mask[MAX_CPUS / CPU_SETSIZE];
    if (sched_getaffinity(0, sizeof mask, mask) == 0)
        return max_i64(CPU_COUNT_S(sizeof mask, mask), nf_cpu_bound_cpus());
#endif
    return nf_online_cpus();
}

int nf_cpu_default_threads(void)
{
    const char *setting = getenv("OMP_NUM_THREADS");
    int64_t threads = setting ? strtoll(setting, NULL, 10) : 0;
    if (threads <= 0)
        threads = min_i64(allowed_cpus(), cgroup_cpus());
    return (int)max_i64(1, min_i64(threads, nf_cpu_max_threads()));
}

/* Not from sysconf, which on some CPUs adds up caches that no single core can reach. */
int64_t nf_cpu_cache_bytes(void)
{
    int64_t kibibytes = 0;
    for (int index = 0; index < MAX_CACHES; index++) {
        char file[32];
        snprintf(file, sizeof file, "index%d/size", index);
        kibibytes = max_i64(kibibytes, read_number("/sys/devices/system/cpu/cpu0/cache", file));
    }
    return kibibytes > 0 ? kibibytes << 10 : DEFAULT_CACHE_BYTES;
}

void nf_cpu_model_name(char *name, size_t capacity)
{
    static const char key[] = "model name\t: ";
    snprintf(name, capacity, "CPU");
    FILE *stream = nf_open_system_file("/proc/cpuinfo");
    if (!stream)
        return;
    char line[LINE_BYTES];
    while (fgets(line, sizeof line, stream)) {
        if (strncmp(line, key, strlen(key)) == 0) {
            const char *model = line + strlen(key);
            snprintf(name, capacity, "%.*s", (int)strcspn(model, "\n"), model);
            break;
        }
    }
    fclose(stream);
}
