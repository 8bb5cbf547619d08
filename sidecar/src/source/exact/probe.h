// The program for uprobes and kprobes. It runs for each call, counts it, and now and then takes a sample.
// probes.rs has the other half of each layout.

#define MAX_BLOCKS 65536
#define MAX_PENDING 1024
#define MAX_NAMESPACE_DEPTH 8

// What a probe is for, in the cookie of its link. Arguments are counted from 1, and 0 is none.
struct cookie {
    u64 pid : 22;
    u64 source : 10;
    // A call weighs the product of these, or with neither 1.
    u64 size_argument : 2;
    u64 count_argument : 2;
    u64 is_sampled : 1;
    // Its first argument is a block that ends.
    u64 frees : 1;
    // Its first argument is where it puts the block that it has made.
    u64 stores : 1;
    // With a first argument of 0, it leaves the work to another function that is probed.
    u64 skips_null : 1;
    // The blocks of its samples are followed.
    u64 follows : 1;
    u64 is_return : 1;
    u64 is_in_kernel : 1;
};

struct settings {
    // Calls or bytes for each sample.
    u64 period;
    // The inode of the sidecar's pid namespace.
    u32 namespace;
    u32 stack_limit;
};

struct tally {
    u64 calls;
    // Those since the last sample.
    u64 unsampled;
};

// A sampled call that has not returned yet.
struct pending {
    u64 time;
    u64 stored_at;
};

struct block {
    u64 pid;
    u64 address;
};

struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
    MAP_NUMBER(max_entries, MAX_SOURCES);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct settings);
} settings SECTION(".maps");

// The loader leaves these three their sizes only if there are probes.
struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    MAP_NUMBER(max_entries, MAX_SOURCES);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct tally);
} tallies SECTION(".maps");

struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_HASH);
    MAP_NUMBER(max_entries, MAX_PENDING);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct pending);
} pending SECTION(".maps");

// The times of the samples whose blocks have not been freed.
struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_HASH);
    MAP_NUMBER(max_entries, MAX_BLOCKS);
    MAP_TYPE(key, struct block);
    MAP_TYPE(value, u64);
} blocks SECTION(".maps");

INLINE struct asker identify_in(struct task_struct *task, u32 inode) {
    struct pid *ids = READ(task->thread_pid);
    u32 levels = READ(ids->level);
    struct pid_namespace *found = 0;
    // Rolled up, the two bounds become one that the verifier of Linux 6.1 does not see the loop reach.
#pragma unroll
    for (u64 level = 0; level < MAX_NAMESPACE_DEPTH; level++) {
        if (level > levels) break;
        struct upid *id = (void *)ids->numbers + level * __builtin_preserve_type_info(*(struct upid *)0, 1);
        struct pid_namespace *namespace = READ(id->ns);
        if (READ(namespace->ns.inum) == inode) {
            found = namespace;
            break;
        }
    }
    return found ? identify(task, found) : (struct asker){};
}

INLINE u64 argument(struct pt_regs *registers, u32 number) {
    u64 first = registers->first, second = registers->second, third = registers->third;
    // Otherwise the compiler picks an address and not a value, which the verifier refuses.
    asm volatile("" : "+r"(first), "+r"(second), "+r"(third));
    return number == 1 ? first : number == 2 ? second : number == 3 ? third : 1;
}

INLINE void follow_block(struct pt_regs *registers, struct asker thread, u32 source) {
    struct pending *call = bpf_map_lookup_elem(&pending, &thread.tid);
    if (!call) return;
    struct block block = {thread.pid, RESULT(registers)};
    if (call->stored_at) {
        int has_failed = (int)block.address != 0;
        if (has_failed || bpf_probe_read_user(&block.address, 8, call->stored_at) != 0) block.address = 0;
    }
    if (block.address && bpf_map_update_elem(&blocks, &block, &call->time, 0) != 0) {
        u64 *count = bpf_map_lookup_elem(&lost, &source);
        if (count) __sync_fetch_and_add(count, 1);
    }
    bpf_map_delete_elem(&pending, &thread.tid);
}

// What a call's sample would stand for, or 0 if it is to have none.
INLINE u64 weigh(struct pt_regs *registers, struct cookie cookie, u64 period, struct tally *tally) {
    if (cookie.size_argument == 0) {
        tally->unsampled += 1;
        // The calls that find no room go to the next sample.
        return tally->unsampled >= period && !is_ring_full() ? tally->unsampled : 0;
    }
    u64 size = argument(registers, cookie.size_argument) * argument(registers, cookie.count_argument);
    if (size >= period) return size;
    return (bpf_get_prandom_u32() * period >> 32) < size ? period : 0;
}

SECTION("uprobe")
int probe(struct pt_regs *registers) {
    union {
        u64 word;
        struct cookie fields;
    } given = {bpf_get_attach_cookie(registers)};
    struct cookie cookie = given.fields;
    u32 source = cookie.source;
    struct settings *wanted = bpf_map_lookup_elem(&settings, &source);
    struct tally *tally = bpf_map_lookup_elem(&tallies, &source);
    if (!wanted || !tally) return 0;
    // A kprobe fires in every process, and so does a probe on a return that another has placed.
    struct task_struct *task = bpf_get_current_task_btf();
    struct asker thread = identify_in(task, wanted->namespace);
    if (thread.pid != cookie.pid) return 0;

    tally->calls += 1;
    if (cookie.is_return) {
        follow_block(registers, thread, source);
        return 0;
    }
    u64 first = argument(registers, 1);
    if (cookie.frees) {
        struct block block = {thread.pid, first};
        bpf_map_delete_elem(&blocks, &block);
    }
    if (!cookie.is_sampled || (cookie.skips_null && first == 0)) return 0;
    struct occasion occasion = {
        .tag = {.source = source, .stack_limit = wanted->stack_limit},
        .thread = thread,
        .lane = 1u << 31 | thread.tid,
        .is_in_kernel = cookie.is_in_kernel,
        .kernel_link = KERNEL_LINK(registers),
        .period = weigh(registers, cookie, wanted->period, tally),
    };
    if (occasion.period == 0) return 0;
    tally->unsampled = 0;
    struct pending call = {take_sample(registers, task, &occasion), cookie.stores ? first : 0};
    if (cookie.follows && call.time) bpf_map_update_elem(&pending, &thread.tid, &call, 0);
    return 0;
}
