//! The types that we write, and the encoding of values.
//!
//! async-profiler's converter reads the fields of the types that it knows by position, so those have its order.

use indexmap::IndexSet;

use super::{METADATA, string_tag};

/// Each is its own id. 0 and 1 are those of the metadata and the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Id {
    Boolean = 4,
    Int,
    Long,
    String,
    Class,
    Thread,
    ClassLoader,
    FrameType,
    ThreadState,
    StackTrace,
    StackFrame,
    Method,
    Package,
    Symbol,
    Label,
    Category,
    ContentType,
    Timestamp,
    Timespan,
    DataAmount,
    ExecutionSample = 101,
    WallClockSample,
    Allocation,
    MonitorEnter,
    Malloc,
    Setting,
    OwnSample,
    OwnMeasure,
    OwnThread,
}

#[derive(Clone, Copy)]
enum Holds {
    Value(Id),
    Constant(Id),
    Array(Id),
    /// A long, with an annotation that gives its unit.
    Amount(Id, &'static str),
}

type Field = (&'static str, Holds);

#[derive(Clone, Copy)]
enum Sort {
    Plain,
    /// It stands for its one field.
    Simple,
    Annotation,
    /// An annotation that tells what a number means.
    Unit,
    /// With its label.
    Event(&'static str),
}

const BOOLEAN: Holds = Holds::Value(Id::Boolean);
const INT: Holds = Holds::Value(Id::Int);
const LONG: Holds = Holds::Value(Id::Long);
const STRING: Holds = Holds::Value(Id::String);
const SYMBOL: Holds = Holds::Constant(Id::Symbol);
const CLASS: Holds = Holds::Constant(Id::Class);
const BYTES: Holds = Holds::Amount(Id::DataAmount, "BYTES");
const TICKS: Holds = Holds::Amount(Id::Timespan, "TICKS");
const START: Field = ("startTime", Holds::Amount(Id::Timestamp, "TICKS"));
const THREAD: Field = ("eventThread", Holds::Constant(Id::Thread));
const SAMPLED: Field = ("sampledThread", Holds::Constant(Id::Thread));
const STACK: Field = ("stackTrace", Holds::Constant(Id::StackTrace));
const STATE: Field = ("state", Holds::Constant(Id::ThreadState));

#[rustfmt::skip]
const TYPES: &[(Id, &str, Sort, &[Field])] = &[
    (Id::Boolean, "boolean", Sort::Plain, &[]),
    (Id::Int, "int", Sort::Plain, &[]),
    (Id::Long, "long", Sort::Plain, &[]),
    (Id::String, "java.lang.String", Sort::Plain, &[]),
    (Id::Class, "java.lang.Class", Sort::Plain, &[
        ("classLoader", Holds::Constant(Id::ClassLoader)), ("name", SYMBOL), ("package", Holds::Constant(Id::Package)),
        ("modifiers", INT),
    ]),
    (Id::Thread, "java.lang.Thread", Sort::Plain, &[
        ("osName", STRING), ("osThreadId", LONG), ("javaName", STRING), ("javaThreadId", LONG),
    ]),
    (Id::ClassLoader, "jdk.types.ClassLoader", Sort::Plain, &[("type", CLASS), ("name", SYMBOL)]),
    (Id::FrameType, "jdk.types.FrameType", Sort::Simple, &[("description", STRING)]),
    (Id::ThreadState, "jdk.types.ThreadState", Sort::Simple, &[("name", STRING)]),
    (Id::StackTrace, "jdk.types.StackTrace", Sort::Plain, &[("truncated", BOOLEAN), ("frames", Holds::Array(Id::StackFrame))]),
    (Id::StackFrame, "jdk.types.StackFrame", Sort::Plain, &[
        ("method", Holds::Constant(Id::Method)), ("lineNumber", INT), ("bytecodeIndex", INT),
        ("type", Holds::Constant(Id::FrameType)),
    ]),
    (Id::Method, "jdk.types.Method", Sort::Plain, &[
        ("type", CLASS), ("name", SYMBOL), ("descriptor", SYMBOL), ("modifiers", INT), ("hidden", BOOLEAN),
    ]),
    (Id::Package, "jdk.types.Package", Sort::Plain, &[("name", SYMBOL)]),
    (Id::Symbol, "jdk.types.Symbol", Sort::Simple, &[("string", STRING)]),
    (Id::Label, "jdk.jfr.Label", Sort::Annotation, &[("value", STRING)]),
    (Id::Category, "jdk.jfr.Category", Sort::Annotation, &[("value", Holds::Array(Id::String))]),
    (Id::ContentType, "jdk.jfr.ContentType", Sort::Annotation, &[]),
    (Id::Timestamp, "jdk.jfr.Timestamp", Sort::Unit, &[("value", STRING)]),
    (Id::Timespan, "jdk.jfr.Timespan", Sort::Unit, &[("value", STRING)]),
    (Id::DataAmount, "jdk.jfr.DataAmount", Sort::Unit, &[("value", STRING)]),
    (Id::ExecutionSample, "jdk.ExecutionSample", Sort::Event("Method Profiling Sample"), &[START, SAMPLED, STACK, STATE]),
    (Id::WallClockSample, "profiler.WallClockSample", Sort::Event("Wall Clock Sample"), &[
        START, SAMPLED, STACK, STATE, ("samples", INT), ("timeSpan", TICKS),
    ]),
    (Id::Allocation, "jdk.ObjectAllocationInNewTLAB", Sort::Event("Allocation in new TLAB"), &[
        START, THREAD, STACK, ("objectClass", CLASS), ("allocationSize", BYTES), ("tlabSize", BYTES),
    ]),
    (Id::MonitorEnter, "jdk.JavaMonitorEnter", Sort::Event("Java Monitor Blocked"), &[
        START, ("duration", TICKS), THREAD, STACK, ("monitorClass", CLASS), ("previousOwner", Holds::Constant(Id::Thread)),
        ("address", LONG),
    ]),
    (Id::Malloc, "profiler.Malloc", Sort::Event("Native Allocation"), &[START, THREAD, STACK, ("address", LONG), ("size", BYTES)]),
    (Id::Setting, "jdk.ActiveSetting", Sort::Event("Recording Setting"), &[START, ("id", LONG), ("name", STRING), ("value", STRING)]),
    (Id::OwnSample, "stackweave.Sample", Sort::Event("Sample of Another Event"), &[
        START, ("duration", TICKS), THREAD, STACK, ("measure", LONG), ("weight", LONG),
    ]),
    (Id::OwnMeasure, "stackweave.Measure", Sort::Event("What Samples Count"), &[
        START, ("id", LONG), ("weight", LONG), ("period", LONG), ("name", STRING), ("unit", STRING),
    ]),
    (Id::OwnThread, "stackweave.Thread", Sort::Event("A Thread's Process"), &[START, THREAD, ("pid", LONG), ("process", STRING)]),
];

#[derive(Default)]
pub struct Encoder(pub Vec<u8>);

impl Encoder {
    pub fn number(&mut self, mut value: u64) {
        for _ in 0..8 {
            if value < 0x80 {
                break;
            }
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    pub fn numbers(&mut self, values: &[u64]) {
        for value in values {
            self.number(*value);
        }
    }

    /// Always as UTF-8, as async-profiler's converter takes no other symbol.
    pub fn text(&mut self, text: &str) {
        self.0.push(string_tag::UTF8);
        self.number(text.len() as u64);
        self.0.extend(text.as_bytes());
    }

    /// Puts the size before what `fill` writes.
    pub fn sized(&mut self, type_id: u64, fill: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.number(type_id);
        fill(self);
        let length = (self.0.len() - start) as u64;
        let width = (1..9).find(|width| length + width < 1 << (7 * width)).unwrap_or(9);
        self.number(length + width);
        self.0[start..].rotate_right(width as usize);
    }

    /// Our types have their strings last.
    pub fn event(&mut self, kind: Id, numbers: &[u64], texts: &[&str]) {
        self.sized(kind as u64, |event| {
            event.numbers(numbers);
            for text in texts {
                event.text(text);
            }
        });
    }
}

/// A tree of elements, in which each string is its index.
#[derive(Default)]
struct Tree {
    strings: IndexSet<String>,
    elements: Encoder,
}

impl Tree {
    fn string(&mut self, text: &str) {
        let index = self.strings.insert_full(text.into()).0;
        self.elements.number(index as u64);
    }

    /// Its children are to follow.
    fn element(&mut self, name: &str, attributes: &[(&str, &str)], children: usize) {
        self.string(name);
        self.elements.number(attributes.len() as u64);
        for (key, value) in attributes {
            self.string(key);
            self.string(value);
        }
        self.elements.number(children as u64);
    }

    fn annotation(&mut self, kind: Id, value: &[(&str, &str)]) {
        self.element("annotation", &[&[("class", id(kind).as_str())], value].concat(), 0);
    }

    fn field(&mut self, (name, holds): Field) {
        let (kind, attribute, unit) = match holds {
            Holds::Value(kind) => (kind, None, None),
            Holds::Constant(kind) => (kind, Some(("constantPool", "true")), None),
            Holds::Array(kind) => (kind, Some(("dimension", "1")), None),
            Holds::Amount(annotation, unit) => (Id::Long, None, Some((annotation, unit))),
        };
        let class = id(kind);
        let attributes: Vec<_> = [("name", name), ("class", &class)].into_iter().chain(attribute).collect();
        self.element("field", &attributes, 1 + usize::from(unit.is_some()));
        self.annotation(Id::Label, &[("value", name)]);
        if let Some((annotation, unit)) = unit {
            self.annotation(annotation, &[("value", unit)]);
        }
    }

    fn class(&mut self, kind: Id, name: &str, sort: Sort, fields: &[Field]) {
        let (attribute, annotations) = match sort {
            Sort::Plain => (None, vec![]),
            Sort::Simple => (Some(("simpleType", "true")), vec![]),
            Sort::Annotation => (Some(("superType", "java.lang.annotation.Annotation")), vec![]),
            Sort::Unit => (Some(("superType", "java.lang.annotation.Annotation")), vec![(Id::ContentType, None)]),
            Sort::Event(label) => (
                Some(("superType", "jdk.jfr.Event")),
                vec![(Id::Label, Some(("value", label))), (Id::Category, Some(("value-0", "Profiling")))],
            ),
        };
        let own = id(kind);
        let attributes: Vec<_> = [("name", name), ("id", &own)].into_iter().chain(attribute).collect();
        self.element("class", &attributes, fields.len() + annotations.len());
        for field in fields {
            self.field(*field);
        }
        for (annotation, value) in annotations {
            self.annotation(annotation, value.as_slice());
        }
    }
}

fn id(kind: Id) -> String {
    (kind as u64).to_string()
}

pub fn write_metadata(out: &mut Encoder) {
    let mut tree = Tree::default();
    tree.element("root", &[], 2);
    tree.element("metadata", &[], TYPES.len());
    for (kind, name, sort, fields) in TYPES {
        tree.class(*kind, name, *sort, fields);
    }
    tree.element("region", &[("locale", "en_US"), ("gmtOffset", "0")], 0);
    out.sized(METADATA, |event| {
        // In joined files, the JDK takes metadata with the id of the chunk before's for the same.
        let (start, duration, id) = (0, 0, crc32fast::hash(&tree.elements.0).into());
        event.numbers(&[start, duration, id, tree.strings.len() as u64]);
        for text in &tree.strings {
            event.text(text);
        }
        event.0.extend(&tree.elements.0);
    });
}
