#include "cli/host_memory.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* The number after `key` on the first line that starts with it, times `unit`; `otherwise` if there is none. */
static int64_t read_figure(const char *path, const char *key, int64_t unit, int64_t otherwise) {
    FILE *file = fopen(path, "re");
    char line[256], *end;
    int64_t figure = otherwise;
    while (file && figure == otherwise && fgets(line, sizeof line, file))
        if (!strncmp(line, key, strlen(key))) {
            int64_t number = strtoll(line + strlen(key), &end, 10);
            figure = end > line + strlen(key) ? number * unit : otherwise;
        }
    if (file)
        fclose(file);
    return figure;
}

int64_t resident_bytes(void) {
    return read_figure("/proc/self/status", "RssAnon:", 1024, 0);
}

/* The tightest limit of a control group and of those above it. A container has its own group as the root. */
static int64_t limit_along(const char *root, char *group, const char *name) {
    int64_t limit = INT64_MAX;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        char path[2 * PATH_MAX];
        snprintf(path, sizeof path, "%s%s/%s", root, group, name);
        limit = least(limit, read_figure(path, "", 1, INT64_MAX));
    }
    return limit;
}

/* Of a container or a batch job, in either version of control groups. */
static int64_t control_group_limit(void) {
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX];
    int64_t limit = INT64_MAX;
    while (groups && fgets(line, sizeof line, groups)) {
        char *first_version = strstr(line, ":memory:");
        if (first_version)
            limit = least(limit, limit_along("/sys/fs/cgroup/memory", first_version + strlen(":memory:"),
                                             "memory.limit_in_bytes"));
        else if (!strncmp(line, "0::", strlen("0::")))
            limit = least(limit, limit_along("/sys/fs/cgroup", line + strlen("0::"), "memory.max"));
    }
    if (groups)
        fclose(groups);
    return limit;
}

int64_t host_memory_of_rank(int64_t ranks) {
    int64_t unused = read_figure("/proc/meminfo", "MemAvailable:", 1024, INT64_MAX / 2);
    return least(unused / ranks + resident_bytes(), control_group_limit() / ranks);
}
