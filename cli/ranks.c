/* Running a model as one of the processes that mpirun has started. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "cli/cli.h"

int launched_rank(void) {
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", NULL};
    for (const char *const *name = variables; *name; name++) {
        const char *rank = getenv(*name);
        if (rank)
            return (int)strtol(rank, NULL, 10);
    }
    return -1;
}

int launched_local_ranks(void) {
    const char *text = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
    int count = text ? (int)strtol(text, NULL, 10) : 1;
    return count > 1 ? count : 1;
}

static char overdue_message[256];

static void give_up(int signal_number) {
    (void)signal_number;
    ssize_t ignored = write(STDERR_FILENO, overdue_message, strlen(overdue_message));
    (void)ignored;
    _exit(EXIT_FAILED);
}

/* MPI starts and ends in calls that wait for every rank and have no time limit. Only a program may exit from those. */
static void start_watchdog(const Arguments *arguments, const char *event) {
    double limit = arguments->timeout > 0 ? arguments->timeout : F8_DEFAULT_TIMEOUT;
    snprintf(overdue_message, sizeof overdue_message,
             "fuse8: error: rank %d: not all ranks %s within the time limit of %g s\n", launched_rank(), event, limit);
    signal(SIGALRM, give_up);
    int64_t microseconds = (int64_t)(limit * 1e6) + 1;
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {microseconds / 1000000, microseconds % 1000000}}, NULL);
}

static void stop_watchdog(void) {
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static f8_status ask_for_mpirun(Model *model, const Arguments *arguments, int ranks) {
    char *message = model->error.message;
    size_t room = sizeof model->error.message;
    size_t length =
        (size_t)snprintf(message, room, "the plan needs %d ranks, so start it as: mpirun -n %d", ranks, ranks);
    for (char *const *word = arguments->command_line; *word && length < room; word++)
        length += (size_t)snprintf(message + length, room - length, strpbrk(*word, " \t\"$&*;<>|()") ? " '%s'" : " %s",
                                   *word);
    return model->error.status = F8_ERROR_ARGUMENT;
}

f8_status model_join_ranks(Model *model, const Arguments *arguments) {
    int ranks = model->info.tp * model->info.dp;
    if (ranks == 1) {
        if (launched_rank() == 1)
            fprintf(stderr, "fuse8: warning: without --tp or --dp, each process runs the whole model by itself\n");
        return F8_OK;
    }
    if (launched_rank() < 0)
        return ask_for_mpirun(model, arguments, ranks);
    f8_communicator_options options = F8_COMMUNICATOR_OPTIONS_INIT;
    options.timeout_seconds = arguments->timeout;
    start_watchdog(arguments, "started");
    f8_status status = f8_communicator_create(&options, &model->communicator, &model->error);
    stop_watchdog();
    TRY(status);
    return f8_communicator_describe(model->communicator, &model->place, &model->error);
}

void model_leave_ranks(Model *model, const Arguments *arguments) {
    if (!model->communicator)
        return;
    warn_of_disagreements(model->instance);
    start_watchdog(arguments, "finished");
    f8_instance_destroy(model->instance);
    f8_communicator_destroy(model->communicator);
    stop_watchdog();
    model->instance = NULL;
    model->communicator = NULL;
}

/* A launcher may also show each rank only the GPU that is meant for it. */
int model_gpu(const Model *model) {
    f8_gpu_info second = F8_GPU_INFO_INIT;
    bool has_choice =
        model->place.local_rank && strcmp(model->info.target, "cpu") != 0 && f8_gpu_describe(1, &second, NULL) == F8_OK;
    return has_choice ? model->place.local_rank : 0;
}

int model_replica(const Model *model) {
    return model->place.rank / model->info.tp;
}

f8_status model_keep_own_batches(Model *model) {
    f8_tensor_info wanted = F8_TENSOR_INFO_INIT;
    for (size_t i = 0; model->info.dp > 1 && f8_plan_tensor(model->plan, i, &wanted, NULL) == F8_OK; i++) {
        f8_tensor batch;
        if ((wanted.role != F8_INPUT && wanted.role != F8_RESULT_GRAD) ||
            f8_tensors_get(model->inputs, wanted.name, &batch, NULL) != F8_OK)
            continue;
        if (batch.rank != wanted.rank + 1 || batch.shape[0] != model->info.dp)
            return model_fail(
                model, F8_ERROR_TENSOR,
                "--input: with --dp %d, '%s' needs a leading axis of size %d, for the replicas, before its own %d",
                model->info.dp, wanted.name, model->info.dp, wanted.rank);
        batch.rank--;
        memmove(batch.shape, batch.shape + 1, (size_t)batch.rank * sizeof *batch.shape);
        batch.data = (char *)batch.data + model_replica(model) * f8_tensor_count(&batch) * f8_dtype_size(batch.dtype);
        TRY(f8_tensors_put(model->inputs, wanted.name, &batch, &model->error));
    }
    return F8_OK;
}
