//! The types that a chunk describes, and the reading of a value by its type.

use std::io::{Read, Seek};
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::bytes::{Bytes, Text};

/// The JDK's is 0.1 MB.
const MAX_METADATA: u64 = 16 << 20;
const MAX_NESTING: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// Any integer of more than a byte, and the key of a constant.
    Varint,
    Byte,
    /// A floating-point number of so many bytes.
    Float(u64),
    Text,
    /// The id of a type whose fields follow.
    Record(u64),
}

pub struct Field {
    pub name: String,
    pub shape: Shape,
    pub is_array: bool,
}

pub struct Type {
    pub name: String,
    pub fields: Vec<Field>,
    /// As samples and frames have, which are nearly all of a file.
    has_only_varints: bool,
}

impl Type {
    pub fn field(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|field| field.name == name)
    }
}

/// The values of one event or constant, by the index of their field. Arrays and nested records are left out.
#[derive(Default)]
pub struct Record {
    numbers: Vec<u64>,
    texts: Vec<(usize, Text)>,
}

impl Record {
    /// 0 for a field that is missing.
    #[inline]
    pub fn number(&self, field: Option<usize>) -> u64 {
        field.and_then(|field| self.numbers.get(field)).copied().unwrap_or(0)
    }

    pub fn text(&self, field: Option<usize>) -> Text {
        self.texts.iter().find(|(index, _)| Some(*index) == field).map_or(Text::Null, |(_, text)| text.clone())
    }
}

struct Element<'a> {
    name: &'a str,
    attributes: Vec<[&'a str; 2]>,
    children: Vec<Self>,
}

impl<'a> Element<'a> {
    fn read(bytes: &mut Bytes<impl Read + Seek>, strings: &'a [String], end: u64, depth: usize) -> Option<Self> {
        let string = |bytes: &mut Bytes<_>| {
            let index = bytes.varint().filter(|_| bytes.position() <= end && depth < MAX_NESTING)?;
            strings.get(index as usize).map(String::as_str)
        };
        let mut element = Self { name: string(bytes)?, attributes: Vec::new(), children: Vec::new() };
        for _ in 0..bytes.varint()? {
            element.attributes.push([string(bytes)?, string(bytes)?]);
        }
        for _ in 0..bytes.varint()? {
            element.children.push(Self::read(bytes, strings, end, depth + 1)?);
        }
        Some(element)
    }

    fn attribute(&self, key: &str) -> Option<&'a str> {
        self.attributes.iter().find(|[own, _]| *own == key).map(|[_, value]| *value)
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.attribute(key)?.parse().ok()
    }

    fn children_named(&self, name: &'static str) -> impl Iterator<Item = &Self> {
        self.children.iter().filter(move |child| child.name == name)
    }
}

pub fn shape_of(name: &str, id: u64) -> Shape {
    match name {
        "long" | "int" | "short" | "char" => Shape::Varint,
        "boolean" | "byte" => Shape::Byte,
        "float" => Shape::Float(4),
        "double" => Shape::Float(8),
        "java.lang.String" => Shape::Text,
        _ => Shape::Record(id),
    }
}

pub struct Metadata {
    pub types: FxHashMap<u64, Type>,
}

impl Metadata {
    pub fn read(bytes: &mut Bytes<impl Read + Seek>, place: Range<u64>) -> Option<Self> {
        let end = place.end.min(place.start + MAX_METADATA);
        bytes.seek(place.start);
        let _start_duration_and_id = [bytes.varint()?, bytes.varint()?, bytes.varint()?];
        let mut strings = Vec::new();
        for _ in 0..bytes.varint()? {
            let text = bytes.text().filter(|_| bytes.position() <= end)?;
            strings.push(if let Text::Inline(text) = text { text } else { String::new() });
        }
        let root = Element::read(bytes, &strings, end, 0)?;
        let classes = || root.children_named("metadata").flat_map(|metadata| metadata.children_named("class"));
        let names: FxHashMap<u64, &str> =
            classes().map(|class| class.number("id").zip(class.attribute("name"))).collect::<Option<_>>()?;
        // One long string may stand for any number of names.
        let name = |element: &Element<'_>| Some(element.attribute("name")?.chars().take(100).collect::<String>());
        let field = |field: &Element<'_>| {
            let (class, is_constant) = (field.number("class")?, field.attribute("constantPool") == Some("true"));
            Some(Field {
                name: name(field)?,
                shape: if is_constant { Shape::Varint } else { shape_of(names.get(&class)?, class) },
                is_array: field.number("dimension").is_some_and(|dimension| dimension > 0),
            })
        };
        let mut types = FxHashMap::default();
        for class in classes() {
            let fields: Vec<Field> = class.children_named("field").map(field).collect::<Option<_>>()?;
            let has_only_varints = fields.iter().all(|field| field.shape == Shape::Varint && !field.is_array);
            types.insert(class.number("id")?, Type { name: name(class)?, fields, has_only_varints });
        }
        Some(Self { types })
    }

    /// A type with no fields is refused, so that each value takes a byte and no loop outlasts the file.
    fn skip_value(&self, bytes: &mut Bytes<impl Read + Seek>, shape: Shape, depth: usize) -> Option<()> {
        match shape {
            Shape::Varint => bytes.varint().map(drop),
            Shape::Byte => bytes.skip(1),
            Shape::Float(size) => bytes.skip(size),
            Shape::Text => bytes.text().map(drop),
            Shape::Record(id) => {
                let kind = self.types.get(&id).filter(|kind| !kind.fields.is_empty() && depth < MAX_NESTING)?;
                kind.fields.iter().try_for_each(|field| self.skip_field(bytes, field, depth + 1))
            }
        }
    }

    pub fn skip_field(&self, bytes: &mut Bytes<impl Read + Seek>, field: &Field, depth: usize) -> Option<()> {
        let count = if field.is_array { bytes.varint()? } else { 1 };
        (0..count).try_for_each(|_| self.skip_value(bytes, field.shape, depth))
    }

    pub fn skip(&self, bytes: &mut Bytes<impl Read + Seek>, shape: Shape) -> Option<()> {
        self.skip_value(bytes, shape, 0)
    }

    /// Replaces the contents of `record`.
    #[inline(always)]
    pub fn record(&self, bytes: &mut Bytes<impl Read + Seek>, kind: &Type, record: &mut Record) -> Option<()> {
        record.texts.clear();
        if kind.has_only_varints {
            if record.numbers.len() < kind.fields.len() {
                record.numbers.resize(kind.fields.len(), 0);
            }
            return bytes.varints(&mut record.numbers[..kind.fields.len()]);
        }
        self.mixed_record(bytes, kind, record)
    }

    fn mixed_record(&self, bytes: &mut Bytes<impl Read + Seek>, kind: &Type, record: &mut Record) -> Option<()> {
        record.numbers.clear();
        for (index, field) in kind.fields.iter().enumerate() {
            let mut number = 0;
            match (field.shape, field.is_array) {
                (Shape::Varint, false) => number = bytes.varint()?,
                (Shape::Byte, false) => number = bytes.byte()?.into(),
                (Shape::Text, false) => record.texts.push((index, bytes.text()?)),
                _ => self.skip_field(bytes, field, 0)?,
            }
            record.numbers.push(number);
        }
        Some(())
    }
}
