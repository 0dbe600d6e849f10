/* The table of commands, and the way from the command line to one of them. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/notes.h"

static const Command commands[] = {
    {"chat", "MODEL", "Talk with a model in the terminal"},
    {"serve", "MODEL", "Serve a model over HTTP, with OpenAI's API"},
    {"compile", "MODEL", "Compile a model and write its plan", OPTIONS_PLAN_OUTPUT | OPTIONS_WEIGHTS | OPTIONS_COMPILE,
     command_compile, compile_notes},
    {"run", "MODEL", "Run one step on safetensors files",
     OPTIONS_FILES | OPTIONS_TRACE | OPTIONS_EXECUTE | OPTIONS_RANKS | OPTIONS_WEIGHTS | OPTIONS_COMPILE, command_run,
     run_notes},
    {"generate", "MODEL", "Continue a prompt of text or of token ids",
     OPTIONS_GENERATE | OPTIONS_EXECUTE | OPTIONS_RANKS | OPTIONS_WEIGHTS | OPTIONS_COMPILE, command_generate,
     generate_notes},
    {"tokenize", "FOLDER", "Write a token file for fuse8 train"},
    {"train", "MODEL", "Train or fine-tune a language model on chats, text or tokens",
     OPTIONS_TRAIN | OPTIONS_EXECUTE | OPTIONS_RANKS | OPTIONS_WEIGHTS | OPTIONS_COMPILE, command_train, train_notes},
    {"explain", "MODEL", "Show the kernels, what was fused and what was not, and the memory",
     OPTIONS_JSON | OPTIONS_HTML | OPTIONS_CLUSTER | OPTIONS_WEIGHTS | OPTIONS_COMPILE, command_explain, explain_notes},
    {"bench", "MODEL", "Time steps on random data, at the dims' bounds",
     OPTIONS_JSON | OPTIONS_TIMING | OPTIONS_TRACE | OPTIONS_EXECUTE | OPTIONS_RANKS | OPTIONS_WEIGHTS |
         OPTIONS_COMPILE,
     command_bench, bench_notes},
    {"audit", "MODEL", "Find where FP8 loses accuracy, and choose a precision for each linear",
     OPTIONS_AUDIT | OPTIONS_JSON | OPTIONS_HTML | OPTIONS_EXECUTE | OPTIONS_WEIGHTS | OPTIONS_COMPILE, command_audit,
     audit_notes},
    {"eval", "MODEL", "Measure on a text what quantization costs a model"},
    {"fetch", "ID", "Download a model from the Hugging Face Hub, and print its folder"},
    {"import", "FOLDER", "Print the spec of a Hugging Face model folder", OPTIONS_FAMILY, command_import, import_notes},
    {"quantize", "FOLDER", "Write an FP8 checkpoint of a Hugging Face model folder", OPTIONS_QUANTIZE | OPTIONS_FAMILY,
     command_quantize, quantize_notes},
    {"check", NULL, "Run small plans of each kind on this machine's device, against the reference",
     OPTIONS_CHECK | OPTIONS_JSON, command_check, check_notes},
    {"info", NULL, "Describe this machine, and what fuse8 can use of it", 0, command_info},
    {NULL},
};

static void print_overview(FILE *out) {
    fprintf(out,
            "fuse8 compiles transformer layers to FP8 plans, and runs them.\n\nUsage: fuse8 COMMAND [OPTIONS]\n\n");
    for (const Command *command = commands; command->name; command++)
        fprintf(out, "  %-8s %-7s %s\n", command->name, command->operand ? command->operand : "", command->summary);
    fprintf(out, "\n" MODEL_HELP
                 "Hub ids, and whatever reads or writes text, need the Python package: pip install '.[serve]'.\n"
                 "'fuse8 COMMAND --help' lists a command's options, and 'fuse8 --version' gives the version.\n");
    fprintf(out, "\n%s", general_notes);
}

/* Whatever a command reads, through any option, it cannot write over. */
static int run_guarded(const Command *command, const Arguments *arguments) {
    f8_error error;
    f8_file_guard *guard;
    if (f8_file_guard_create(&guard, &error) != F8_OK)
        return report(&error);
    int status = command->run(arguments);
    f8_file_guard_destroy(guard);
    return status;
}

/* A list of ids with a stray sign in it is more likely a mistake than a text. */
static bool has_text_prompt(const Generating *generating) {
    const char *prompt = generating->prompt ? generating->prompt : "", mark[] = "\xEF\xBB\xBF";
    for (const char *at = strncmp(prompt, mark, strlen(mark)) ? prompt : prompt + strlen(mark); *at; at++)
        if ((unsigned char)*at > SCHAR_MAX || isalpha((unsigned char)*at))
            return true;
    return generating->is_text;
}

static int hand_to_python(char **argv) {
    return python_exec((const char *const *)argv + 1);
}

static int run_command(const Command *command, int argc, char **argv) {
    if (!command->run)
        return hand_to_python(argv);
    Arguments arguments;
    int status;
    if (arguments_parse(command, argc - 2, argv + 2, &arguments, &status)) {
        arguments.command_line = argv;
        status = has_text_prompt(&arguments.generating) ? hand_to_python(argv) : resolve_folders(&arguments);
        if (status == EXIT_DONE)
            status = run_guarded(command, &arguments);
    }
    arguments_destroy(&arguments);
    return status;
}

static int dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    for (const Command *command = commands; command->name; command++)
        if (!strcmp(argv[1], command->name))
            return run_command(command, argc, argv);
    if (!strcmp(argv[1], "--version"))
        printf("fuse8 %s\n", f8_version());
    else if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help"))
        print_overview(stdout);
    else
        return usage_error(NULL, "unknown command '%s'", argv[1]);
    return EXIT_DONE;
}

/* Or the next file to be opened would take the place of a closed one, and get its messages. A write still fails. */
static void hold_standard_descriptors(void) {
    int descriptor = open("/dev/null", O_RDONLY);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO)
        descriptor = open("/dev/null", O_RDONLY);
    if (descriptor >= 0)
        close(descriptor);
}

int main(int argc, char **argv) {
    signal(SIGXFSZ, SIG_IGN); /* a file that grows past its limit is then an error like any other, and is cleaned up */
    hold_standard_descriptors();
    int status = dispatch(argc, argv);
    if (!fflush(stdout) && !ferror(stdout))
        return status;
    fprintf(stderr, "fuse8: error: cannot write to standard output: %s\n", strerror(errno));
    return EXIT_FAILED;
}
