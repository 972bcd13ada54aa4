// What linker names and cubins say about a kernel. The driver cannot list a module's variables.
#pragma once
#include <cxxabi.h>
#include <elf.h>

#include <cstdlib>
#include <cstring>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace kopt {

inline std::string demangled(const std::string& symbol) {
    char* text = symbol.rfind("_Z", 0) ? nullptr : abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
    std::string result = text ? text : symbol;
    free(text);
    return result;
}

// UNKNOWN items may be or hold pointers. Tables of addresses are often passed as 64-bit integers.
enum class Items { FLOATS, INTEGERS, UNKNOWN };

inline Items items_of(const std::string& type) {
    if (type.find('*') != type.size() - 1) return Items::UNKNOWN;
    std::string name = type.substr(0, std::min(type.find(" const"), type.size() - 1));
    if (name.rfind("unsigned ", 0) == 0 || name.rfind("signed ", 0) == 0) name.erase(0, name.find(' ') + 1);
    if (!name.empty() && name.back() >= '1' && name.back() <= '4') name.pop_back();
    for (const char* each : {"float", "double", "__half", "__nv_bfloat16", "c10::Half", "c10::BFloat16"}) {
        if (name == each) return Items::FLOATS;
    }
    for (const char* each : {"int", "uint", "short", "ushort", "char", "uchar", "bool"}) {
        if (name == each) return Items::INTEGERS;
    }
    return Items::UNKNOWN;
}

// What parameter `index` of a demangled declaration points to.
inline Items items_of_parameter(const std::string& declaration, size_t index, size_t count) {
    size_t end = declaration.size() - 1;
    int depth = 0;
    for (size_t at = end; at-- > 0;) {
        char letter = declaration[at];
        depth += (letter == ')' || letter == '>') - (letter == '(' || letter == '<');
        if (depth > 0 || (depth == 0 && letter != ',')) continue;
        size_t start = at + 1 + (letter == ',');
        if (--count == index) return start < end ? items_of(declaration.substr(start, end - start)) : Items::UNKNOWN;
        end = at;
    }
    return Items::UNKNOWN;
}

struct Cubin {
    std::set<std::string> functions;
    std::vector<std::string> variables;
};

inline Cubin read_cubin(const char* image, size_t size) {
    Cubin cubin;
    auto header = (const Elf64_Ehdr*)image;
    if (!image || size < sizeof *header || memcmp(image, ELFMAG, SELFMAG)) return cubin;
    size_t count = header->e_shnum;
    if (header->e_shoff + count * sizeof(Elf64_Shdr) > size || header->e_shstrndx >= count) return cubin;
    auto sections = (const Elf64_Shdr*)(image + header->e_shoff);
    auto text = [&](size_t table, size_t offset) { return image + sections[table].sh_offset + offset; };
    for (auto table = sections; table < sections + count; ++table) {
        if (table->sh_type != SHT_SYMTAB) continue;
        auto symbols = (const Elf64_Sym*)(image + table->sh_offset);
        for (auto symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbol; ++symbol) {
            if (!symbol->st_size || symbol->st_shndx >= count) continue;
            const char* name = text(table->sh_link, symbol->st_name);
            std::string_view home = text(header->e_shstrndx, sections[symbol->st_shndx].sh_name);
            if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC) {
                cubin.functions.insert(name);
            } else if (home == ".nv.constant3" || home.substr(0, 10) == ".nv.global") {
                // String literals and libcu++'s tag objects are not the program's.
                if (name[0] != '$' && !strstr(name, "4cuda3std")) cubin.variables.push_back(name);
            }
        }
    }
    return cubin;
}

}  // namespace kopt
