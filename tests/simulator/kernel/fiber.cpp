#include "tests/simulator/kernel/fiber.hpp"

#include <cstdio>
#include <sys/mman.h>

#include "tests/simulator/driver/memory.hpp"

// It ends in a jump, because the processor would predict a return from the calls of the context that was left.
asm(R"(
    .pushsection .text
    .globl switch_context
    .hidden switch_context
    .type switch_context, @function
switch_context:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .size switch_context, . - switch_context
    .popsection
)");

namespace sim {
namespace {

constexpr size_t STACK_BYTES = 576 << 10; // a GPU's thread may have 512 KiB of local memory
constexpr int SAVED_REGISTERS = 6;

struct Stacks : std::vector<Range> {};

Range new_stack(size_t number) {
    void *memory =
        mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, PAGE_BYTES, PROT_NONE) != 0) {
        perror("simulated device: cannot make a stack");
        abort();
    }
    size_t stagger = number % 128 * 320; // or the tops of all stacks would compete for the same cache sets
    return {address_of(memory) + PAGE_BYTES, address_of(memory) + STACK_BYTES - stagger};
}

} // namespace

Range fiber_stack(unsigned number) {
    auto &stacks = immortal<Stacks>();
    while (stacks.size() <= number)
        stacks.push_back(new_stack(stacks.size()));
    return stacks[number];
}

Context new_context(Range stack, void (*body)()) {
    Context top = pointer_to<void *>(stack.end);
    *--top = nullptr; // where `body` would return to
    *--top = reinterpret_cast<void *>(body);
    return top - SAVED_REGISTERS;
}

} // namespace sim
