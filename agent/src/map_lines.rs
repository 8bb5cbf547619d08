//! The lines of a perf map, in perf-map-agent's styles.

use std::fmt::Write;
use std::sync::Arc;

use dashmap::DashMap;
use stackweave_jvmti::{CompiledMethod, InlineSite, Jvmti, Method};
use stackweave_wire::map_style::{MapStyle, Unfold};

/// The cache is emptied at this size, so that class churn cannot grow it.
const MAX_CACHED: usize = 8192;

struct Described {
    class: String,
    name: String,
    descriptor: String,
    file: Option<String>,
    lines: Vec<(u16, u16)>,
}

/// Unfolding meets the same inlined methods again and again, on several threads.
pub struct Namer {
    style: MapStyle,
    cache: DashMap<usize, Arc<Described>>,
}

pub fn push_line(lines: &mut String, address: usize, size: usize, name: &str) {
    if size > 0 {
        let _ = writeln!(lines, "{address:x} {size:x} {}", name.replace(['\n', '\r', '\0'], " "));
    }
}

impl Namer {
    pub fn new(style: MapStyle) -> Self {
        Self { style, cache: DashMap::with_shard_amount(4) }
    }

    fn describe(&self, jvmti: Jvmti, method: Method<'_>) -> Option<Arc<Described>> {
        if let Some(known) = self.cache.get(&method.id()) {
            return Some(known.clone());
        }
        let class = jvmti.declaring_class(method).ok()?;
        let (name, descriptor) = jvmti.method_name(method).ok()?;
        let positions = self.style.source_positions;
        let described = Arc::new(Described {
            class: jvmti.class_signature(class).ok()?,
            name,
            descriptor,
            file: positions.then(|| jvmti.source_file(class).ok()).flatten(),
            lines: positions.then(|| jvmti.line_numbers(method).ok()).flatten().unwrap_or_default(),
        });
        if self.style.unfold != Unfold::No {
            if self.cache.len() >= MAX_CACHED {
                self.cache.clear();
            }
            self.cache.insert(method.id(), described.clone());
        }
        Some(described)
    }

    fn method(&self, jvmti: Jvmti, method: Method<'_>, bci: i32) -> String {
        let Some(method) = self.describe(jvmti, method) else { return "[unknown]".into() };
        let mut text = match method.class.strip_prefix('L').and_then(|class| class.strip_suffix(';')) {
            Some(class) if self.style.dotted_classes => class.replace('/', "."),
            _ => method.class.clone(),
        };
        let _ = write!(text, "::{}{}", method.name, if self.style.descriptors { &method.descriptor } else { "" });
        if let (Some(file), Some(line)) = (&method.file, stackweave_wire::line_of(&method.lines, bci)) {
            let _ = write!(text, "({file}:{line})");
        }
        text
    }

    fn site(&self, jvmti: Jvmti, site: &InlineSite<'_>, root: &str) -> String {
        let mut names = site.methods.iter().zip(site.bcis).map(|(method, bci)| self.method(jvmti, *method, *bci));
        match self.style.unfold {
            Unfold::All => names.rev().collect::<Vec<_>>().join("->"),
            Unfold::InRoot if site.methods.len() > 1 => format!("{} in {root}", names.next().unwrap_or_default()),
            _ => names.next().unwrap_or_default(),
        }
    }

    /// Lines that cover the code once.
    pub fn lines(&self, jvmti: Jvmti, code: &CompiledMethod<'_>) -> String {
        let (root, end) = (self.method(jvmti, code.method, 0), code.address + code.size);
        let sites = if self.style.unfold == Unfold::No { Vec::new() } else { code.inline_sites() };
        let sites = sites.iter().filter(|site| !site.methods.is_empty() && (code.address..=end).contains(&site.pc));
        // A site describes the code that ends at its pc.
        let stretches = sites.map(|site| (site.pc, self.site(jvmti, site, &root))).chain([(end, root.clone())]);
        let (mut lines, mut start) = (String::new(), code.address);
        let mut stretches = stretches.peekable();
        while let Some((end, name)) = stretches.next() {
            if end > start && stretches.peek().is_none_or(|(_, next)| *next != name) {
                push_line(&mut lines, start, end - start, &name);
                start = end;
            }
        }
        lines
    }
}
