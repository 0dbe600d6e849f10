#include "base/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static bool try_open(Library *library, Phrase name) {
    *library = (Library){dlopen(name.text, RTLD_NOW | RTLD_LOCAL), name};
    return library->handle != NULL;
}

Status library_open(Library *library, const char *name, const char *what, Diag *diag) {
    return try_open(library, phrase("%s", name)) ? OK
                                                 : FAIL(diag, ERR_UNSUPPORTED, "cannot load %s: %s", what, dlerror());
}

Status library_open_cuda(Library *library, const char *stem, const char *what, Diag *diag) {
    const char *home = getenv("CUDA_HOME");
    Phrase folders[] = {{""}, phrase("%s/lib64/", home ? home : "/usr/local/cuda")};
    for (int folder = 0; folder < COUNT_OF(folders); folder++)
        for (int version = 13; version >= 12; version--)
            if (try_open(library, phrase("%s%s.%d", folders[folder].text, stem, version)))
                return OK;
    return FAIL(diag, ERR_UNSUPPORTED, "cannot load %s: there is no %s.13 or .12 on the library path or in %s", what,
                stem, folders[1].text);
}

Status library_find(const Library *library, const char *name, void *function, Diag *diag) {
    void *address = dlsym(library->handle, name);
    memcpy(function, &address, sizeof address);
    return address ? OK : FAIL(diag, ERR_UNSUPPORTED, "%s is too old: it has no %s", library->name.text, name);
}
