// Runs for each sample of our own perf events, and copies the thread's registers, the kernel's chain, the used part of
// its stack, and what a runtime has asked for. It walks nothing. records.rs and model/ask.rs have the other half of each layout.
//
// `make bpf` builds an object for each processor from it.

#include "kernel.h"

// The helpers that read memory serve only programs whose licence is compatible with the GPL.
char LICENSE[] SECTION("license") = "Dual MIT/GPL";

#define PAGE 4096ull
#define LARGEST_PIECE (4 * PAGE)
// Of a stack whose end is unknown, such as a coroutine's in the heap.
#define MAX_BLIND_COPY (64 << 10)
// A stack pointer further than this below an end is taken to be in another stack. The kernel maps nothing within
// 128 MB below the first thread's (`mmap_base` in arch/x86/mm/mmap.c).
#define MAX_FIRST_STACK (128 << 20)
#define MAX_THREAD_STACK (8 << 20)
// Each unreadable page costs a fault.
#define MAX_HOLES 64
#define CHAIN_BYTES (127 * 8)

#define MAX_SOURCES 1024
#define MAX_ASKERS 1024
#define MAX_STEPS 256
#define MAX_ASKED_BYTES (256 << 10)
#define SEEN_PLACES 16384

// --- What the sidecar tells -------------------------------------------------------------------------------------------

// In each event's `sig_data`, which the kernel copies to heirs and otherwise leaves alone without `sigtrap`.
struct tag {
    u16 source;
    u16 wants_user_chain;
    u32 stack_limit;
};

// When to wake the sidecar.
struct alarm {
    // When so many bytes wait in the ring.
    u64 backlog;
    u64 for_novel_sample;
};

enum operation {
    SET, ADD, SUBTRACT, AND, SHIFT_LEFT, LOAD32, LOAD64, COPY, IF_EQUAL, IF_BELOW, SHIFT_RIGHT, XOR, MULTIPLY
};

// The last five can only be read.
enum { VARIABLES = 11, ZERO = VARIABLES, SP, FP, TASK, THREAD_POINTER, REGISTERS = 16 };

// Its operand is `registers[base] + offset`.
struct step {
    u8 operation;
    u8 subject;
    u8 base;
    u8 unused;
    // Where to go on if a read fails or a condition holds, counted from this step.
    int jump;
    u64 offset;
};

struct ask {
    u64 length;
    struct step steps[MAX_STEPS];
};

// With a `tid` of 0, for all threads.
struct asker {
    u32 pid;
    u32 tid;
};

// --- What the sidecar gets --------------------------------------------------------------------------------------------

enum kind { SAMPLE, KERNEL_CHAIN, USER_CHAIN, STACK, ASKED };
enum extent { NO_USER_STACK, WHOLE, PAST_LIMIT, UNREADABLE, RING_FULL, END_UNKNOWN };
enum state { RUNNABLE, INTERRUPTIBLE, UNINTERRUPTIBLE };

// Starts each record. The pieces of a sample follow it in the ring, between those of other CPUs.
struct header {
    u16 kind;
    u16 length;
    // What tells one sample's pieces from another's: the CPU, or for a probe, which can be preempted, the thread.
    u32 lane;
    u64 address;
};

struct sample {
    struct header header;
    u64 time;
    u64 event_id;
    u64 period;
    u32 pid;
    u32 tid;
    u16 source;
    u16 pieces;
    u8 extent;
    u8 state;
    u8 is_novel;
    u8 unused;
    struct pt_regs registers;
};

struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_RINGBUF);
    // The loader sets it.
    MAP_NUMBER(max_entries, PAGE);
} ring SECTION(".maps");

// The samples for which the ring had no room, by source.
struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
    MAP_NUMBER(max_entries, MAX_SOURCES);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, u64);
} lost SECTION(".maps");

struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
    MAP_NUMBER(max_entries, 1);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, struct alarm);
} alarm SECTION(".maps");

struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_HASH);
    MAP_NUMBER(max_entries, MAX_ASKERS);
    MAP_TYPE(key, struct asker);
    MAP_TYPE(value, struct ask);
} asks SECTION(".maps");

// Hashes of the places at which threads have been sampled.
struct {
    MAP_NUMBER(type, BPF_MAP_TYPE_ARRAY);
    MAP_NUMBER(max_entries, SEEN_PLACES);
    MAP_TYPE(key, u32);
    MAP_TYPE(value, u64);
} seen SECTION(".maps");

// --- Copying ----------------------------------------------------------------------------------------------------------

enum outcome { DONE, FAULT, NO_ROOM };

// The copy of a range of memory, while it is being made.
struct copy {
    u64 next;
    u64 end;
    // Up to here it goes page by page, since a larger read has failed.
    u64 careful_until;
    u32 kind;
    u32 lane;
    u32 holes_allowed;
    u32 has_holes;
    u32 outcome;
    // Of the whole sample.
    u32 pieces;
};

// The last eighth is kept for the samples themselves, so that a full ring costs depth before it costs counts.
INLINE int is_ring_full(void) {
    return bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA) > bpf_ringbuf_query(&ring, BPF_RB_RING_SIZE) / 8 * 7;
}

INLINE void fill_header(struct header *header, enum kind kind, u32 lane, u32 length, u64 address) {
    header->kind = kind;
    header->lane = lane;
    header->length = length;
    header->address = address;
}

// The verifier wants `room` to be a constant. Only `length` bytes of it are touched.
INLINE enum outcome copy_into(u64 room, enum kind kind, u32 lane, u64 address, u64 length) {
    struct header *piece = bpf_ringbuf_reserve(&ring, sizeof *piece + room, 0);
    if (!piece) return NO_ROOM;
    // Otherwise the compiler drops the check, which the verifier needs.
    asm volatile("" : "+r"(length));
    if (length > room || bpf_probe_read_user(piece + 1, length, address) != 0) {
        bpf_ringbuf_discard(piece, BPF_RB_NO_WAKEUP);
        return FAULT;
    }
    fill_header(piece, kind, lane, length, address);
    bpf_ringbuf_submit(piece, BPF_RB_NO_WAKEUP);
    return DONE;
}

// As a function of its own it would take the stack past 512 bytes on Linux 6.1, which gives each call at least 32.
INLINE int copy_piece(u32 kind, u32 lane, u64 address, u64 length) {
    if (is_ring_full()) return NO_ROOM;
    if (length <= 64) return copy_into(64, kind, lane, address, length);
    if (length <= 128) return copy_into(128, kind, lane, address, length);
    if (length <= 1024) return copy_into(1024, kind, lane, address, length);
    if (length <= PAGE) return copy_into(PAGE, kind, lane, address, length);
    return copy_into(LARGEST_PIECE, kind, lane, address, length);
}

// Tells whether there is more to copy. A helper cannot fault a page in, so one that is untouched or swapped out fails.
GLOBAL int copy_next(struct copy *copy) {
    if (!copy || copy->next >= copy->end) return 0;
    u64 in_page = PAGE - copy->next % PAGE;
    u64 length = copy->next < copy->careful_until ? in_page : LARGEST_PIECE;
    if (length > copy->end - copy->next) length = copy->end - copy->next;

    int outcome = copy_piece(copy->kind, copy->lane, copy->next, length);
    if (outcome == DONE) {
        copy->pieces += 1;
    } else if (outcome == FAULT && length > in_page) {
        copy->careful_until = copy->next + length;
        return 1;
    } else if (outcome == FAULT && copy->holes_allowed > 0) {
        copy->holes_allowed -= 1;
        copy->has_holes = 1;
    } else {
        copy->outcome = outcome;
        return 0;
    }
    copy->next += length;
    return copy->next < copy->end;
}

GLOBAL int copy_several(struct copy *copy) {
#pragma nounroll
    for (int round = 0; round < 24; round++) {
        if (!copy_next(copy)) return 0;
    }
    return 1;
}

// The rounds are enough for 1 MB even page by page.
GLOBAL int copy_range(struct copy *copy, u64 start, u64 length) {
    if (!copy) return FAULT;
    copy->next = start;
    copy->end = start + length;
    copy->careful_until = 0;
    copy->outcome = DONE;
#pragma nounroll
    for (int round = 0; round < 16; round++) {
        if (!copy_several(copy)) break;
    }
    return copy->outcome;
}

// `flags` tell whose chain it is. The link register, if any, stands in the place of its address.
INLINE void copy_chain(void *context, struct copy *copy, enum kind kind, u64 flags, u64 link) {
    struct header *piece = bpf_ringbuf_reserve(&ring, sizeof *piece + CHAIN_BYTES, 0);
    if (!piece) return;
    long length = bpf_get_stack(context, piece + 1, CHAIN_BYTES, flags);
    fill_header(piece, kind, copy->lane, length > 0 ? length : 0, link);
    bpf_ringbuf_submit(piece, BPF_RB_NO_WAKEUP);
    copy->pieces += 1;
}

// --- The stack --------------------------------------------------------------------------------------------------------

// The bytes from `sp` to the end of the stack that it is in, or 0 if that is unknown.
//
// The first thread's ends at `argc`. glibc and musl put any other thread's descriptor above its stack, and on x86-64 the
// descriptor starts with its own address.
INLINE u64 used_stack(struct task_struct *task, u64 sp) {
    if (sp - task->sas_ss_sp < task->sas_ss_size) return task->sas_ss_sp + task->sas_ss_size - sp;
    u64 below_arguments = task->mm->start_stack + 8 - sp;
    if (below_arguments <= MAX_FIRST_STACK) return below_arguments;
    u64 descriptor = THREAD_POINTER_OF(task);
    if (task->pid == task->tgid || descriptor - sp > MAX_THREAD_STACK) return 0;
    if (!POINTS_TO_ITSELF) return descriptor - sp;
    u64 first_word = 0;
    bpf_probe_read_user(&first_word, sizeof first_word, descriptor);
    return first_word == descriptor ? descriptor - sp : 0;
}

INLINE enum extent copy_stack(struct task_struct *task, struct copy *copy, u64 sp, u64 limit) {
    u64 used = used_stack(task, sp);
    enum extent extent = WHOLE;
    if (used == 0) {
        extent = limit < MAX_BLIND_COPY ? PAST_LIMIT : END_UNKNOWN;
        used = limit < MAX_BLIND_COPY ? limit : MAX_BLIND_COPY;
    } else if (used > limit) {
        extent = PAST_LIMIT;
        used = limit;
    } else {
        copy->holes_allowed = MAX_HOLES;
    }
    copy->kind = STACK;
    int outcome = copy_range(copy, sp, used);
    if (outcome == NO_ROOM) return RING_FULL;
    // Where the end is unknown, the first unreadable page is as a rule the guard above the stack.
    if (extent != END_UNKNOWN && (outcome == FAULT || copy->has_holes)) return UNREADABLE;
    return extent;
}

// --- What a runtime has asked for -------------------------------------------------------------------------------------

struct machine {
    u64 registers[REGISTERS];
    u64 next_step;
    u64 bytes_allowed;
    struct copy copy;
};

// Tells whether to go on.
GLOBAL int run_step(struct machine *machine, struct ask *ask) {
    if (!machine || !ask) return 0;
    u64 index = machine->next_step;
    if (index >= MAX_STEPS || index >= ask->length) return 0;
    struct step step = ask->steps[index];
    u64 *subject = &machine->registers[step.subject % REGISTERS];
    u64 operand = machine->registers[step.base % REGISTERS] + step.offset;
    u64 loaded = 0;
    int jumps = 0;
    switch (step.operation) {
    case SET: *subject = operand; break;
    case ADD: *subject += operand; break;
    case SUBTRACT: *subject -= operand; break;
    case AND: *subject &= operand; break;
    case XOR: *subject ^= operand; break;
    case MULTIPLY: *subject *= operand; break;
    case SHIFT_LEFT: *subject <<= operand % 64; break;
    case SHIFT_RIGHT: *subject >>= operand % 64; break;
    case LOAD32:
        jumps = bpf_probe_read_user(&loaded, 4, operand) != 0;
        *subject = loaded;
        break;
    case LOAD64:
        jumps = bpf_probe_read_user(&loaded, 8, operand) != 0;
        *subject = loaded;
        break;
    case COPY: {
        u64 length = *subject < machine->bytes_allowed ? *subject : machine->bytes_allowed;
        machine->bytes_allowed -= length;
        jumps = copy_range(&machine->copy, operand, length) != DONE;
        break;
    }
    case IF_EQUAL: jumps = *subject == operand; break;
    case IF_BELOW: jumps = *subject < operand; break;
    default: return 0;
    }
    machine->next_step = index + (jumps ? step.jump : 1);
    return 1;
}

GLOBAL int run_several(struct machine *machine, struct ask *ask) {
#pragma nounroll
    for (int round = 0; round < 64; round++) {
        if (!run_step(machine, ask)) return 0;
    }
    return 1;
}

// It ends after 8,192 steps, whatever they are.
GLOBAL int run_ask(struct machine *machine, u32 pid, u32 tid) {
    struct asker asker = {pid, tid};
    struct ask *ask = bpf_map_lookup_elem(&asks, &asker);
    if (!machine || !ask) return 0;
    machine->next_step = 0;
#pragma nounroll
    for (int round = 0; round < 128; round++) {
        if (!run_several(machine, ask)) break;
    }
    return 0;
}

// --- The sample -------------------------------------------------------------------------------------------------------

// A task's id as perf reports it: in the namespace of whoever opened the event, and 0 if it has none there.
// `ids` must come from `READ`: the verifier of Linux 6.1 refuses a sum of a typed pointer and a product.
INLINE u32 id_in(struct pid_namespace *namespace, u32 level, struct pid *ids) {
    if (!ids || READ(ids->level) < level) return 0;
    struct upid *id = (void *)ids->numbers + (u64)level * __builtin_preserve_type_info(*(struct upid *)0, 1);
    return READ(id->ns) == namespace ? READ(id->nr) : 0;
}

INLINE struct asker identify(struct task_struct *task, struct pid_namespace *namespace) {
    u32 level = READ(namespace->level);
    // A task that has been reaped runs on for a moment, with no id.
    if (level == 0 && task->thread_pid) return (struct asker){task->tgid, task->pid};
    return (struct asker){id_in(namespace, level, READ(task->group_leader->thread_pid)),
                          id_in(namespace, level, READ(task->thread_pid))};
}

// As `sched:sched_switch` would tell it.
INLINE enum state state_of(struct task_struct *task) {
    u32 state = task->__state;
    if (state == TASK_RUNNING) return RUNNABLE;
    return (state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) == TASK_UNINTERRUPTIBLE ? UNINTERRUPTIBLE : INTERRUPTIBLE;
}

// Whether no sample of the process has had this sp and about this pc. Such a one may need names that only the living
// process can give. Two places that share a slot only seem novel more often.
INLINE int is_novel(struct sample *sample) {
    u64 hash = sample->registers.sp;
    hash = hash * 0x9e3779b97f4a7c15 + (sample->registers.ip >> 10);
    hash = hash * 0x9e3779b97f4a7c15 + sample->pid;
    hash *= 0x9e3779b97f4a7c15;
    u32 slot = (hash >> 40) % SEEN_PLACES;
    u64 *last = bpf_map_lookup_elem(&seen, &slot);
    if (!last || *last == hash) return 0;
    *last = hash;
    return 1;
}

INLINE void copy_user_side(void *context, struct task_struct *task, struct tag tag, struct sample *sample,
                           struct machine *machine) {
    bpf_probe_read_kernel(&sample->registers, sizeof sample->registers, bpf_task_pt_regs(task));
    // The workers of io_uring have a process's memory, but never run its code.
    if (sample->registers.ip == 0) return;
    enum extent extent = copy_stack(task, &machine->copy, sample->registers.sp, tag.stack_limit);
    sample->extent = extent;
    if (tag.wants_user_chain && extent != WHOLE && extent != RING_FULL) {
        copy_chain(context, &machine->copy, USER_CHAIN, BPF_F_USER_STACK, 0);
    }

    machine->registers[SP] = sample->registers.sp;
    machine->registers[FP] = sample->registers.fp;
    machine->registers[TASK] = sample->registers.task;
    machine->registers[THREAD_POINTER] = THREAD_POINTER_OF(task);
    machine->bytes_allowed = MAX_ASKED_BYTES;
    machine->copy.kind = ASKED;
    machine->copy.holes_allowed = 0;
    run_ask(machine, sample->pid, 0);
    run_ask(machine, sample->pid, sample->tid);
    sample->is_novel = is_novel(sample);
}

INLINE u64 wakeup_for(struct sample *sample, u64 backlog_before) {
    u32 only = 0;
    struct alarm *wanted = bpf_map_lookup_elem(&alarm, &only);
    if (!wanted) return BPF_RB_NO_WAKEUP;
    int has_crossed = backlog_before < wanted->backlog && bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA) >= wanted->backlog;
    return has_crossed || (sample->is_novel && wanted->for_novel_sample) ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;
}

// What a sample says besides its stack.
struct occasion {
    struct tag tag;
    struct asker thread;
    u32 lane;
    u32 is_in_kernel;
    u64 kernel_link;
    u64 event_id;
    u64 period;
};

// Returns its time, or 0 if the ring had no room.
INLINE u64 take_sample(void *context, struct task_struct *task, struct occasion *occasion) {
    // The sample is reserved first and submitted last, so the sidecar sees none of it before all is there.
    u64 backlog = bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA);
    struct sample *sample = bpf_ringbuf_reserve(&ring, sizeof *sample, 0);
    if (!sample) {
        u32 source = occasion->tag.source;
        u64 *count = bpf_map_lookup_elem(&lost, &source);
        if (count) __sync_fetch_and_add(count, 1);
        return 0;
    }
    u64 time = bpf_ktime_get_ns();
    fill_header(&sample->header, SAMPLE, occasion->lane, 0, 0);
    sample->time = time;
    sample->event_id = occasion->event_id;
    sample->period = occasion->period;
    sample->pid = occasion->thread.pid;
    sample->tid = occasion->thread.tid;
    sample->source = occasion->tag.source;
    sample->extent = NO_USER_STACK;
    sample->state = state_of(task);
    sample->is_novel = 0;

    struct machine machine = {.copy.lane = occasion->lane};
    if (occasion->is_in_kernel) copy_chain(context, &machine.copy, KERNEL_CHAIN, 0, occasion->kernel_link);
    if (task->mm && !(task->flags & PF_KTHREAD)) copy_user_side(context, task, occasion->tag, sample, &machine);
    sample->pieces = machine.copy.pieces;
    bpf_ringbuf_submit(sample, wakeup_for(sample, backlog));
    return time;
}

// Returning 0 keeps perf from writing a sample of its own.
SECTION("perf_event")
int capture(struct bpf_perf_event_data *context) {
    struct task_struct *task = bpf_get_current_task_btf();
    struct perf_event *event = READ(((struct bpf_perf_event_data_kern *)context)->event);
    // An inherited event has the namespace of the task that forked, so perf asks its parent (`perf_event_pid_type`).
    struct perf_event *parent = READ(event->parent);
    struct perf_event *opened = parent ? parent : event;
    struct occasion occasion = {
        .thread = identify(task, READ(opened->ns)),
        .lane = bpf_get_smp_processor_id(),
        .is_in_kernel = IS_IN_KERNEL(&context->regs),
        .kernel_link = KERNEL_LINK(&context->regs),
        .event_id = READ(opened->id),
        .period = context->sample_period,
    };
    if (occasion.thread.pid == 0 || occasion.thread.tid == 0) return 0;
    bpf_probe_read_kernel(&occasion.tag, sizeof occasion.tag, &event->attr.sig_data);
    take_sample(context, task, &occasion);
    return 0;
}

#include "probe.h"
