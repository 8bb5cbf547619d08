//! The kernel's functions, from `/proc/kallsyms`.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::demangle;
use crate::core::advice::Right;
use crate::core::model::{Frame, Kind, Library};
use crate::core::process::kernel_setting;

pub struct Kernel {
    /// Each symbol's address, and where its line starts in `names`. Symbols of data end the function before them.
    entries: Vec<(u64, Option<u32>)>,
    names: Vec<u8>,
}

impl Kernel {
    /// What would make `/proc/kallsyms` tell its addresses (`kallsyms_show_value` in kernel/ksyms_common.c).
    pub(crate) fn cure_for_hidden_names() -> String {
        let (right, setting) = (Right::ReadKernelNames, kernel_setting("kptr_restrict"));
        match right.way() {
            None if setting == Some(2) => "`sysctl kernel.kptr_restrict=1`".into(),
            None => "none: they are in a module or a program that has gone, or in another kernel".into(),
            Some(way) if setting == Some(2) => format!("`sysctl kernel.kptr_restrict=1`, and {way}"),
            Some(way) => format!("{way}, or `sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`"),
        }
    }

    /// No function is thought to be longer. Code that was loaded later than the table was read lies further off.
    const REACH: u64 = 1 << 16;

    pub fn running() -> Self {
        match std::fs::File::open("/proc/kallsyms") {
            Ok(file) => Self::parse(BufReader::with_capacity(1 << 16, file)),
            Err(_) => Self::parse(std::io::empty()),
        }
    }

    pub fn parse(mut text: impl BufRead) -> Self {
        let (mut entries, mut names, mut line) = (Vec::new(), Vec::new(), String::new());
        while text.read_line(&mut line).is_ok_and(|length| length > 0) {
            if let Some((address, rest)) = line.split_once(' ')
                && let Ok(address @ 1..) = u64::from_str_radix(address, 16)
                && let Some((kind, name)) = rest.split_once(' ')
                && !name.starts_with("__pfx_")
            {
                let is_code = matches!(kind, "t" | "T" | "w" | "W");
                entries.push((address, is_code.then_some(names.len() as u32)));
                if is_code {
                    names.extend(name.bytes());
                }
            }
            line.clear();
        }
        entries.sort_unstable();
        Self { entries, names }
    }

    /// Without the right to see them, every address reads as 0.
    pub fn is_hidden(&self) -> bool {
        self.entries.is_empty()
    }

    fn line(&self, offset: u32) -> Option<&str> {
        std::str::from_utf8(self.names[offset as usize..].split(|byte| *byte == b'\n').next()?).ok()
    }

    pub fn address_of(&self, name: &str) -> Option<u64> {
        self.entries.iter().find(|(_, line)| line.and_then(|line| self.line(line)) == Some(name)).map(|entry| entry.0)
    }

    pub fn frame(&self, address: u64) -> Option<Frame> {
        let (start, line) = *self.entries[..self.entries.partition_point(|(start, _)| *start <= address)].last()?;
        if address - start >= Self::REACH {
            return None;
        }
        let line = self.line(line?)?;
        Some(match line.split_once('\t') {
            None => Self::named(line),
            Some((name, module)) => {
                let library = Library { path: module.into(), build_id: String::new() };
                Frame { library: Some(Arc::new(library)), ..Self::named(name) }
            }
        })
    }

    pub fn named(symbol: &str) -> Frame {
        static LIBRARY: LazyLock<Arc<Library>> =
            LazyLock::new(|| Arc::new(Library { path: "[kernel]".into(), build_id: String::new() }));
        Frame { library: Some(LIBRARY.clone()), ..Frame::new(demangle(symbol), Kind::Kernel) }
    }
}

/// The symbols for a recording. The kernel takes a tenth of a second to list them, so another thread waits for that.
pub struct KernelNames {
    reader: Option<JoinHandle<Kernel>>,
    kernel: Option<Kernel>,
    read_at: Instant,
    /// What to add to an address to get the running kernel's.
    slide: u64,
    /// The addresses that can be named. Each boot moves modules on their own.
    named: Range<u64>,
}

impl KernelNames {
    /// Modules and BPF programs come and go, and take each other's addresses.
    const LIFETIME: Duration = Duration::from_secs(300);

    pub fn start_reading() -> Self {
        let reader = std::thread::Builder::new().name("kallsyms".into()).spawn(Kernel::running).ok();
        Self { reader, kernel: None, read_at: Instant::now(), slide: 0, named: 0..u64::MAX }
    }

    pub fn known(kernel: Kernel, slide: u64) -> Self {
        let text = || Some(kernel.address_of("_stext")?..kernel.address_of("_etext")?);
        let named = (slide != 0).then(text).flatten().unwrap_or(0..u64::MAX);
        Self { reader: None, kernel: Some(kernel), read_at: Instant::now(), slide, named }
    }

    /// For a recording of another kernel.
    pub(crate) fn none() -> Self {
        Self::known(Kernel::parse(std::io::empty()), 0)
    }

    /// Reads the running kernel's again, if they are old.
    pub fn renew(&mut self) {
        if self.read_at.elapsed() > Self::LIFETIME {
            *self = Self::start_reading();
        }
    }

    /// Whether [`Self::frame`] would be quick.
    pub fn is_ready(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn frame(&mut self, address: u64) -> Option<Frame> {
        let address = Some(address.wrapping_add(self.slide)).filter(|address| self.named.contains(address))?;
        let read = || self.reader.take().and_then(|reader| reader.join().ok()).unwrap_or_else(Kernel::running);
        self.kernel.get_or_insert_with(read).frame(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_ends_at_the_next_symbol() {
        let kernel = Kernel::parse(&b"100 T vfs_read\n200 D jiffies\n300 t poll.isra.0\t[nic]\n"[..]);
        let name = |address| kernel.frame(address).map(|frame| frame.name);
        assert_eq!([name(0x1ff), name(0x300)], [Some("vfs_read".into()), Some("poll".into())]);
        assert_eq!([name(0xff), name(0x200), name(1 << 40)], [None, None, None]);
        assert!(Kernel::parse(&b"0000000000000000 T vfs_read\n"[..]).is_hidden());
    }

    #[test]
    fn another_boot_s_modules_have_no_names() {
        let kernel = Kernel::parse(&b"100 T _stext\n110 T vfs_read\n200 T _etext\n300 t poll\t[nic]\n"[..]);
        let mut names = KernelNames::known(kernel, 0x10);
        assert_eq!([0x100, 0x300].map(|at| names.frame(at).map(|frame| frame.name)), [Some("vfs_read".into()), None]);
    }
}
