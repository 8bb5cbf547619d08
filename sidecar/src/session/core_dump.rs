//! One stack for each thread of a core file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use indexmap::IndexMap;

use super::dump::{ThreadDump, ThreadState, stacks_only};
use crate::core::advice::Advice;
use crate::core::arch::SP;
use crate::core::model::{Extent, FileImage, Sample, Snapshot, State, Timestamp, UserStack};
use crate::core::pipeline::{Circumstances, Detail, World};
use crate::core::process::core_file::{CoreFile, CoreProcess, CoreThread};
use crate::core::process::{Root, raise_descriptor_limit};
use crate::core::runtime::{RUNTIMES, Settings};
use crate::core::source::{Event, Mark};
use crate::core::symbol::{Elf, KernelNames, SearchPaths};

const FIRST_PAGE: usize = 4096;
const MAX_STACK: usize = 16 << 20;
const MAX_LISTED: usize = 5;

/// A mapped file that is no program, such as an archive of classes.
struct DataFile(File);

impl FileImage for DataFile {
    fn length(&self) -> u64 {
        self.0.metadata().map_or(0, |facts| facts.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.0.read_exact_at(buffer, offset).ok()
    }
}

enum Found {
    Same(Arc<Elf>),
    /// The core has nothing to tell by.
    Unchecked(Arc<Elf>),
    Data(Arc<DataFile>),
    Other,
    Missing,
}

/// A core has the first page of each program and library (`coredump_filter` in core(5)), and so as a rule its build id.
fn find(path: &Path, first_page: &[u8], search: &SearchPaths) -> Found {
    let mirrored = search.symfs.as_ref().and_then(|dir| Root::open(dir).ok()?.open_file(path).ok());
    let header = Elf::from_bytes(first_page.to_vec());
    let mut outcome = Found::Missing;
    for file in mirrored.into_iter().chain(Root::open_own_file(path).ok()) {
        let program = file.try_clone().ok().and_then(Elf::open);
        match (&header, program) {
            (None, None) => return Found::Data(Arc::new(DataFile(file))),
            (None, Some(program)) => return Found::Unchecked(Arc::new(program)),
            (Some(header), Some(program)) if is_same(header, first_page, &program) => {
                return Found::Same(Arc::new(program));
            }
            (Some(_), _) => outcome = Found::Other,
        }
    }
    outcome
}

fn is_same(header: &Elf, first_page: &[u8], program: &Elf) -> bool {
    match header.build_id() {
        Some(id) => program.build_id() == Some(id),
        None => program
            .read(0, program.length().min(first_page.len() as u64))
            .is_some_and(|own| first_page.starts_with(&own)),
    }
}

fn note_on(paths: &[&PathBuf], fate: &str, cure: &str) -> Option<Advice> {
    let mut names: Vec<String> = paths.iter().take(MAX_LISTED).map(|path| path.display().to_string()).collect();
    if paths.len() > MAX_LISTED {
        names.push(format!("{} more", paths.len() - MAX_LISTED));
    }
    (!paths.is_empty()).then(|| Advice::new(format!("{fate}: {}", names.join(", ")), cure))
}

/// Gives each mapping its file, and tells of those that it could not.
fn find_files(core: &mut CoreFile, search: &SearchPaths) -> Vec<Advice> {
    let mut by_path = IndexMap::<PathBuf, Found>::new();
    let mut programs = Vec::new();
    for index in 0..core.files.len() {
        let mapping = core.files[index].mapping.clone();
        let found = by_path.entry(mapping.path.clone()).or_insert_with(|| {
            let first_page =
                if mapping.offset == 0 { core.dumped(mapping.range.start, FIRST_PAGE) } else { Vec::new() };
            if first_page.starts_with(b"\x7fELF") {
                programs.push(mapping.path.clone());
            }
            // Another may have taken the place of a deleted file, and only a program can be told from it.
            let may_be_there =
                mapping.is_ordinary_file() && (mapping.path == mapping.original_path() || !first_page.is_empty());
            if may_be_there { find(mapping.original_path(), &first_page, search) } else { Found::Missing }
        });
        let (image, is_code): (Option<Arc<dyn FileImage>>, bool) = match found {
            Found::Same(program) | Found::Unchecked(program) => {
                (Some(program.clone()), program.is_code_at(mapping.offset, core.page_size))
            }
            Found::Data(file) => (Some(file.clone()), false),
            Found::Other | Found::Missing => (None, programs.contains(&mapping.path)),
        };
        let executable = core.is_executable(mapping.range.start).unwrap_or(is_code);
        core.files[index].mapping.executable = executable;
        core.files[index].image = image;
    }
    let those =
        |is_such: fn(&Found) -> bool| by_path.iter().filter(move |(_, found)| is_such(found)).map(|(path, _)| path);
    let other: Vec<_> = those(|found| matches!(found, Found::Other)).collect();
    let missing: Vec<_> =
        those(|found| matches!(found, Found::Missing)).filter(|path| programs.contains(path)).collect();
    let unchecked: Vec<_> = those(|found| matches!(found, Found::Unchecked(_))).collect();
    let cure = "pass --symfs with a directory that has the files of the core's machine";
    let notes = [
        note_on(&other, "these files are not those that the process had, and give no names", cure),
        note_on(&missing, "these files are missing, and so are their names", cure),
        note_on(
            &unchecked,
            "the core does not tell whether these are the files that the process had",
            "make sure that they are",
        ),
    ];
    notes.into_iter().flatten().collect()
}

fn sample(core: &CoreFile, thread: &CoreThread) -> Sample {
    let registers = core.arch.saved_registers(&thread.saved);
    let sp = registers.get(SP).unwrap_or(0);
    let mut stack = core.dumped(sp, MAX_STACK);
    stack.truncate(core.arch.below_descriptor(&stack, sp).unwrap_or(stack.len()));
    let snapshot = Snapshot { extent: Extent::Fixed, turns: Some(0), ..Snapshot::new(registers, stack) };
    let state =
        Some(if core.arch.is_in_system_call(&thread.saved, core) { State::Interruptible } else { State::Preempted });
    Sample { pid: core.pid, tid: thread.tid, weight: 1, state, user: UserStack::Copied(snapshot), ..Sample::default() }
}

pub fn dump_core(path: &Path, detail: Detail, settings: Settings) -> Result<ThreadDump> {
    raise_descriptor_limit();
    let open = || CoreFile::open(Root::open_own_file(&path.canonicalize()?)?);
    let mut core = open().with_context(|| format!("cannot read {}", path.display()))?;
    let mut notes = find_files(&mut core, &detail.search);
    if core.missing_bytes > 0 {
        let cause = format!(
            "the core is cut short by {} KB, so stacks and names are missing",
            core.missing_bytes.div_ceil(1024)
        );
        notes.insert(0, Advice::new(cause, "make it again, with room on the disk and `ulimit -c unlimited`"));
    }
    let process = CoreProcess(Arc::new(core));
    let core = &process.0;
    let mut pipeline = stacks_only(detail, World { settings, ..World::of(process.clone(), KernelNames::none()) });
    pipeline.tell_all_tasks_apart();
    for note in notes {
        pipeline.note(note);
    }
    pipeline.warm_up(core.pid);
    let (time, mut threads) = (Timestamp::now(), Vec::new());
    for thread in &core.threads {
        pipeline.take(Event::from(sample(core, thread)).at(time));
        // gcore's own signal stops each thread.
        let has_crashed = threads.is_empty() && ![0, libc::SIGSTOP].contains(&core.signal);
        let signal = has_crashed.then_some(core.signal);
        let state = if core.arch.is_in_system_call(&thread.saved, &**core) { 'S' } else { 'R' };
        threads.push(ThreadState { tid: thread.tid, name: core.name.clone(), state, cpu: None, signal });
    }
    for runtime in RUNTIMES {
        runtime.dump_tasks_of_core(&process, &mut |timed| pipeline.take(timed));
    }
    let (profile, summary) = pipeline.cut(time, Mark::End, Circumstances::default());
    Ok(ThreadDump { profile, summary, threads })
}
