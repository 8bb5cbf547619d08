// The little of the kernel that capture.bpf.c needs. The loader finds each field's offset in the running kernel's BTF.

typedef unsigned char u8;
typedef signed char s8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// The verifier checks a global function once, and not again for each round of a loop that calls it.
#define GLOBAL __attribute__((noinline))

// include/uapi/linux/bpf.h
enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_PERCPU_ARRAY = 6, BPF_MAP_TYPE_RINGBUF = 27 };
enum { BPF_RB_NO_WAKEUP = 1, BPF_RB_FORCE_WAKEUP = 2 };
enum { BPF_RB_AVAIL_DATA = 0, BPF_RB_RING_SIZE = 1 };
enum { BPF_F_USER_STACK = 1 << 8 };

#define MAP_NUMBER(name, value) int (*name)[value]
#define MAP_TYPE(name, type) type *name

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_map_update_elem)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const bpf_map_delete_elem)(void *map, const void *key) = (void *)3;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;
static u32 (*const bpf_get_prandom_u32)(void) = (void *)7;
static u32 (*const bpf_get_smp_processor_id)(void) = (void *)8;
static long (*const bpf_get_stack)(void *context, void *to, u32 size, u64 flags) = (void *)67;
static long (*const bpf_probe_read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const bpf_probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static void *(*const bpf_ringbuf_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const bpf_ringbuf_submit)(void *record, u64 flags) = (void *)132;
static void (*const bpf_ringbuf_discard)(void *record, u64 flags) = (void *)133;
static u64 (*const bpf_ringbuf_query)(void *ring, u64 what) = (void *)134;
static struct task_struct *(*const bpf_get_current_task_btf)(void) = (void *)158;
static u64 (*const bpf_get_attach_cookie)(void *context) = (void *)174;
static struct pt_regs *(*const bpf_task_pt_regs)(struct task_struct *task) = (void *)175;

// A field behind a pointer whose type the verifier does not know.
#define READ(field)                                           \
    ({                                                        \
        typeof(field) value;                                  \
        bpf_probe_read_kernel(&value, sizeof value, &(field)); \
        value;                                                \
    })

// include/linux/sched.h
enum { TASK_RUNNING = 0, TASK_UNINTERRUPTIBLE = 2, TASK_NOLOAD = 0x400 };
enum { PF_KTHREAD = 0x200000 };

#include "arch.h"

// include/uapi/linux/bpf_perf_event.h
struct bpf_perf_event_data {
    struct pt_regs regs;
    u64 sample_period;
    u64 addr;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct ns_common {
    unsigned int inum;
};

struct pid_namespace {
    struct ns_common ns;
    unsigned int level;
};

struct upid {
    int nr;
    struct pid_namespace *ns;
};

struct pid {
    unsigned int level;
    struct upid numbers[];
};

struct mm_struct {
    unsigned long start_stack;
};

struct task_struct {
    unsigned int __state;
    unsigned int flags;
    struct mm_struct *mm;
    int pid;
    int tgid;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    unsigned long sas_ss_sp;
    unsigned long sas_ss_size;
    struct thread_struct thread;
};

struct perf_event_attr {
    u64 sig_data;
};

struct perf_event {
    struct perf_event_attr attr;
    struct perf_event *parent;
    struct pid_namespace *ns;
    u64 id;
};

// What a program's context really points to.
struct bpf_perf_event_data_kern {
    struct perf_event *event;
};

#pragma clang attribute pop
