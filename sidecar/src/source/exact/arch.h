// What depends on the processor.

#ifdef FOR_aarch64

// `struct user_pt_regs` of arch/arm64/include/uapi/asm/ptrace.h, with which the kernel's own starts.
struct pt_regs {
    u64 first, second, third, x3_to_27[25], task, fp, lr, sp, ip, state;
};

#define RESULT(registers) (registers)->first
// Without its signature.
#define KERNEL_LINK(registers) ((registers)->lr | 0xffffull << 48)
#define IS_IN_KERNEL(registers) (((registers)->state & 0xf) != 0)
// It lies above the thread's descriptor.
#define THREAD_POINTER_OF(task) (task)->thread.uw.tp_value
#define POINTS_TO_ITSELF 0

struct thread_struct {
    struct {
        unsigned long tp_value;
    } __attribute__((preserve_access_index)) uw;
} __attribute__((preserve_access_index));

#else

// arch/x86/include/uapi/asm/ptrace.h
struct pt_regs {
    u64 r15, task, r13, r12, fp, bx, r11, r10, r9, r8, ax, cx, third, second, first, orig_ax, ip, cs, flags, sp, ss;
};

#define RESULT(registers) (registers)->ax
#define KERNEL_LINK(registers) 0
#define IS_IN_KERNEL(registers) (((registers)->cs & 3) == 0)
#define THREAD_POINTER_OF(task) (task)->thread.fsbase
#define POINTS_TO_ITSELF 1

struct thread_struct {
    unsigned long fsbase;
} __attribute__((preserve_access_index));

#endif
