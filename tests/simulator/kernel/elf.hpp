// A view of an ELF64 image in memory. Like the real driver, it trusts the image to be whole.
#pragma once

#include <algorithm>
#include <cstring>
#include <elf.h>
#include <string_view>
#include <vector>

namespace sim {

class Elf {
  public:
    struct Symbol : Elf64_Sym {
        std::string_view name;
    };

    explicit Elf(const void *image) : bytes(static_cast<const char *>(image)) {}

    bool is_valid() const {
        return strncmp(bytes, ELFMAG, SELFMAG) == 0 && bytes[EI_CLASS] == ELFCLASS64;
    }

    template <class T> T read(size_t offset) const {
        T value;
        memcpy(&value, bytes + offset, sizeof value);
        return value;
    }

    Elf64_Ehdr header() const {
        return read<Elf64_Ehdr>(0);
    }

    // Both tables of headers come after the contents.
    size_t size() const {
        Elf64_Ehdr h = header();
        return std::max(h.e_phoff + size_t{h.e_phnum} * h.e_phentsize, h.e_shoff + size_t{h.e_shnum} * h.e_shentsize);
    }

    std::vector<Elf64_Shdr> sections() const {
        std::vector<Elf64_Shdr> all(header().e_shnum);
        for (size_t i = 0; i < all.size(); i++)
            all[i] = section(i);
        return all;
    }

    std::string_view name_of(const Elf64_Shdr &named) const {
        return bytes + section(header().e_shstrndx).sh_offset + named.sh_name;
    }

    std::vector<Symbol> symbols() const {
        std::vector<Symbol> all;
        for (const Elf64_Shdr &table : sections())
            for (size_t at = 0; table.sh_type == SHT_SYMTAB && at < table.sh_size; at += sizeof(Elf64_Sym)) {
                auto symbol = read<Elf64_Sym>(table.sh_offset + at);
                all.push_back({symbol, bytes + section(table.sh_link).sh_offset + symbol.st_name});
            }
        return all;
    }

  private:
    Elf64_Shdr section(size_t index) const {
        return read<Elf64_Shdr>(header().e_shoff + index * sizeof(Elf64_Shdr));
    }

    const char *bytes;
};

} // namespace sim
