#include "tests/simulator/kernel/host_kernel.hpp"

#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <link.h>
#include <spawn.h>
#include <sstream>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/simulator/kernel/elf.hpp"

asm(".pushsection .rodata\n"
    "prelude_text:\n"
    ".incbin \"" KERNEL_DIR "/intrinsics.hpp\"\n"
    ".incbin \"" KERNEL_DIR "/prelude.cuh\"\n"
    ".byte 0\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char prelude_text[];

namespace sim {
namespace {

namespace fs = std::filesystem;

// The sanitizers serve only to insert calls. These are renamed to reach hooks.cpp, even in a process that has the
// sanitizers' own runtimes.
std::string compiler_flags() {
    std::string flags = "-std=c++17 -O1 -w -pipe -fPIC -shared -nostdlib -fno-plt -fvisibility=hidden -fno-exceptions "
                        "-fno-rtti -fno-gnu-unique -fno-stack-protector -fno-strict-aliasing -fno-math-errno "
                        "-fno-asynchronous-unwind-tables -fstack-clash-protection -ffp-contract=off "
                        "-fsanitize=thread,alignment,bounds -fno-sanitize-recover=alignment,bounds "
                        "--param=tsan-instrument-func-entry-exit=0 -Wl,--wrap=__tsan_init "
                        "-Wl,--wrap=__ubsan_handle_type_mismatch_v1_abort "
                        "-Wl,--wrap=__ubsan_handle_out_of_bounds_abort";
    for (const char *access : {"read", "write"})
        for (const char *size : {"1", "2", "4", "8", "16", "_range"})
            flags.append(" -Wl,--wrap=__tsan_").append(access).append(size);
    return __builtin_cpu_supports("fma") ? flags + " -mfma" : flags;
}

// A __grid_constant__ parameter is one object for the whole grid, which on the host is a reference.
std::string host_source(const std::string &name, std::string source) {
    constexpr std::string_view QUALIFIER = "const __grid_constant__ ";
    if (size_t at = source.rfind(QUALIFIER); at != std::string::npos)
        source.insert(std::min(source.find(' ', at + QUALIFIER.size()), source.size()), "&");
    return prelude_text + ("#line 1 \"" + name + ".cu\"\n") + source + "\nFUSE8_SIM_EXPORT(" + name + ")\n";
}

fs::path cache_folder() {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    fs::path root = cache && *cache ? fs::path(cache) : home && *home ? fs::path(home) / ".cache" : ".cache";
    std::error_code ignored; // writing there fails next
    fs::create_directories(root / "fuse8-simulator", ignored);
    return root / "fuse8-simulator";
}

// FNV-1a, in 128 bits.
std::string content_hash(const std::string &text) {
    using Wide = unsigned __int128;
    Wide hash = Wide{0x6C62272E07BB0142} << 64 | 0x62B821756295C58D;
    for (unsigned char byte : text)
        hash = (hash ^ byte) * (Wide{1} << 88 | 0x13B);
    char digits[33];
    snprintf(digits, sizeof digits, "%016" PRIx64 "%016" PRIx64, uint64_t(hash >> 64), uint64_t(hash));
    return digits;
}

bool run_command(std::vector<std::string> words) {
    std::vector<char *> argv(words.size() + 1);
    std::transform(words.begin(), words.end(), argv.begin(), [](std::string &word) { return word.data(); });
    pid_t child = 0;
    int status = -1;
    if (posix_spawnp(&child, argv[0], nullptr, nullptr, argv.data(), environ) != 0)
        return false;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    return status == 0;
}

// Builds under a private name and then renames, so that no other process sees half a library.
bool compile(const std::string &flags, const std::string &source, const std::string &library) {
    static std::atomic<int> serial;
    std::string draft = library + "." + std::to_string(getpid()) + "." + std::to_string(serial++);
    std::ofstream(draft + ".cpp") << source;
    Dl_info simulator;
    dladdr(prelude_text, &simulator);
    std::vector<std::string> words = {KERNEL_COMPILER, draft + ".cpp", simulator.dli_fname, "-lm", "-lc", "-o", draft};
    std::istringstream split(flags);
    for (std::string flag; split >> flag;)
        words.push_back(flag);
    bool built = run_command(words) && rename(draft.c_str(), library.c_str()) == 0;
    unlink((draft + ".cpp").c_str());
    return built;
}

// A kernel's only variables are its shared arrays, so they are the objects in .bss.
void find_memory(HostKernel &kernel, const std::string &library) {
    std::ostringstream contents;
    contents << std::ifstream(library).rdbuf();
    std::string image = contents.str();
    Elf elf(image.data());
    link_map *loaded = nullptr;
    dlinfo(kernel.library.get(), RTLD_DI_LINKMAP, &loaded);
    auto range = [&](Address start, size_t size) {
        return Range{loaded->l_addr + start, loaded->l_addr + start + size};
    };
    std::vector<Elf64_Shdr> sections = elf.sections();
    for (const Elf64_Shdr &section : sections)
        if (elf.name_of(section) == ".rodata" || elf.name_of(section) == ".data.rel.ro")
            kernel.constants.push_back(range(section.sh_addr, section.sh_size));
    for (const Elf::Symbol &symbol : elf.symbols())
        if (ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT && symbol.st_shndx < sections.size() &&
            sections[symbol.st_shndx].sh_type == SHT_NOBITS)
            kernel.shared_arrays.push_back(range(symbol.st_value, symbol.st_size));
}

} // namespace

std::unique_ptr<HostKernel> HostKernel::load(const std::string &name, const std::string &source) {
    std::string flags = compiler_flags(), text = host_source(name, source);
    std::string path = cache_folder() / (content_hash(KERNEL_COMPILER __VERSION__ + flags + text) + ".so");
    if (access(path.c_str(), R_OK) != 0 && !compile(flags, text, path)) {
        fprintf(stderr, "simulated device: kernel %s: %s cannot make %s\n", name.c_str(), KERNEL_COMPILER,
                path.c_str());
        return nullptr;
    }
    void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        fprintf(stderr, "simulated device: kernel %s: %s\n", name.c_str(), dlerror());
        return nullptr;
    }
    auto entry = *static_cast<decltype(HostKernel::entry) *>(dlsym(library, "fuse8_sim_entry"));
    size_t argument_bytes = *static_cast<size_t *>(dlsym(library, "fuse8_sim_argument_bytes"));
    auto kernel = std::make_unique<HostKernel>(HostKernel{name, entry, argument_bytes, {}, {}, {library, dlclose}});
    find_memory(*kernel, path);
    return kernel;
}

} // namespace sim
