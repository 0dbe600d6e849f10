#include "runtime/comm/mpi_library.h"

#include <dlfcn.h>

#define SONAME "libmpi.so.40"

static bool is_loaded(const char *name) {
    void *handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle)
        dlclose(handle);
    return handle != NULL;
}

/* Its handles would mean nothing to Open MPI. The names are those of MPICH and its kin. */
static bool has_another_mpi(const Library *process) {
    return !is_loaded(SONAME) &&
           (dlsym(process->handle, "PMPI_Init") || is_loaded("libmpi.so.12") || is_loaded("libmpich.so.12"));
}

/* Symbols come from the whole process: a program that is linked with MPI holds the live copies of the handles' objects
 * itself. */
Status mpi_open(Mpi *mpi, Diag *diag) {
    Library process = {dlopen(NULL, RTLD_NOW), {SONAME}};
    if (has_another_mpi(&process))
        return FAIL(diag, ERR_UNSUPPORTED,
                    "this process has loaded another MPI than Open MPI's " SONAME
                    ", which is the only one that fuse8 can use");
    if (!dlopen(SONAME, RTLD_NOW | RTLD_GLOBAL))
        return FAIL(diag, ERR_UNSUPPORTED, "cannot load Open MPI: %s", dlerror());
#define FIND_FUNCTION(name, parameters) TRY(library_find(&process, #name, &mpi->name, diag));
#define FIND_HANDLE(Type, ours, symbol, theirs) TRY(library_find(&process, #symbol, &mpi->ours, diag));
    OPEN_MPI_FUNCTIONS(FIND_FUNCTION)
    OPEN_MPI_HANDLES(FIND_HANDLE)
    return OK;
}
