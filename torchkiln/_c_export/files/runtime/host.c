/* The processor's instruction set, and the cores that this process may use. */
#include <cpuid.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

/* The registers that the kernel saves, as bits of XCR0. */
#define SAVES_YMM 0x06
#define SAVES_ZMM 0xe6
/* Bits of CPUID's leaf 7, which the headers of older compilers lack. */
#define HAS_AVX_VNNI (1 << 4)
#define HAS_AVX512_BF16 (1 << 5)
#define HAS_AVX512_VNNI (1 << 11)

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* 4 for x86-64-v4 (AVX-512), 3 for x86-64-v3 (AVX2), else 1. */
int tk_host_level(void) {
    unsigned a, b, c, d, basic = 0, extended = 0, structured = 0, saved = 0;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid(0x80000001, &a, &b, &extended, &d);
    __get_cpuid_count(7, 0, &a, &structured, &c, &d);
    if (has(basic, bit_OSXSAVE))
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(basic, bit_AVX | bit_F16C | bit_FMA | bit_MOVBE | bit_POPCNT | bit_SSE4_2) ||
        !has(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !has(extended, bit_LZCNT) || !has(saved, SAVES_YMM))
        return 1;
    unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return has(structured, avx512) && has(saved, SAVES_ZMM) ? 4 : 3;
}

/* One bit for each extension, in the order of their names in opening.c. */
int tk_host_extensions(void) {
    unsigned a, b, c, d, structured = 0, further = 0;
    __get_cpuid_count(7, 0, &a, &b, &structured, &d);
    __get_cpuid_count(7, 1, &further, &b, &c, &d);
    return has(further, HAS_AVX_VNNI) | has(structured, HAS_AVX512_VNNI) << 1 | has(further, HAS_AVX512_BF16) << 2;
}

/* Reads up to two numbers from a file of a control group. Those that it lacks are left as they are. */
static void read_numbers(const char *mount, const char *group, const char *name, long *numbers) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "/sys/fs/cgroup%s%s/%s", mount, group, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    for (int n = 0; n < 2 && fscanf(file, "%ld", &numbers[n]) == 1;)
        n++;
    fclose(file);
}

/* The least of `cores` and the quotas, of version 1 or 2, on a control group and its ancestors. */
static long within_quota(long cores, char *group) {
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        *end = '\0';
        long limit[3] = {0}; /* the quota, then the period */
        read_numbers("/cpu", group, "cpu.cfs_quota_us", limit);
        read_numbers("/cpu", group, "cpu.cfs_period_us", limit + 1);
        read_numbers("", group, "cpu.max", limit);
        if (limit[0] > 0 && limit[1] > 0 && limit[0] / limit[1] < cores)
            cores = limit[0] / limit[1];
    }
    return cores;
}

int tk_available_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                                : CPU_COUNT(&allowed);
    FILE *membership = fopen("/proc/self/cgroup", "re");
    if (membership) {
        /* A line is a number, some controllers and the group's path, with colons between. */
        for (char line[PATH_MAX]; fgets(line, sizeof line, membership);) {
            line[strcspn(line, "\n")] = '\0';
            char *group = strchr(line, '/');
            if (group)
                cores = within_quota(cores, group);
        }
        fclose(membership);
    }
    return cores > 1 ? cores : 1;
}

int tk_default_threads(void) {
    const char *text = getenv("OMP_NUM_THREADS");
    long asked = text ? strtol(text, NULL, 10) : 0, cores = tk_available_cores();
    return asked > 0 && asked < cores ? asked : cores;
}
