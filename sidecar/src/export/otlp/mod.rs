//! A window of the spool as an OTLP request. The attributes are those of OpenTelemetry's semantic conventions.

mod messages;

use std::hash::Hash;
use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;
use rustc_hash::FxBuildHasher;

use self::messages as pb;
use super::spool::Window;
use crate::core::profile::{Frame, Owner};
use crate::core::runtime::spelling::telemetry_type;

pub const PATH: &str = "/v1development/profiles";
/// For our labels. Any other keeps its name.
const RESOURCE_KEYS: [(&str, &str); 5] = [
    ("service_name", "service.name"),
    ("host", "host.name"),
    ("process", "process.executable.name"),
    ("pid", "process.pid"),
    ("container", "container.id"),
];

struct Table<T>(IndexSet<T, FxBuildHasher>);

impl<T: Default + Eq + Hash> Default for Table<T> {
    fn default() -> Self {
        Self([T::default()].into_iter().collect())
    }
}

impl<T: Eq + Hash> Table<T> {
    fn index(&mut self, entry: T) -> i32 {
        self.0.insert_full(entry).0 as i32
    }

    fn entries(self) -> Vec<T> {
        self.0.into_iter().collect()
    }
}

#[derive(Default)]
struct Tables {
    mappings: Table<pb::Mapping>,
    locations: Table<pb::Location>,
    functions: Table<pb::Function>,
    strings: Table<String>,
    attributes: Table<pb::Attribute>,
    stacks: Table<pb::Stack>,
}

impl Tables {
    fn string(&mut self, text: &str) -> i32 {
        self.strings.index(text.into())
    }

    fn attribute(&mut self, key: &str, value: pb::Value) -> i32 {
        let key = self.string(key);
        self.attributes.index(pb::Attribute { key, value: Some(pb::AnyValue { value: Some(value) }) })
    }

    fn text_attribute(&mut self, key: &str, text: &str) -> Option<i32> {
        (!text.is_empty()).then(|| self.attribute(key, pb::Value::Text(text.into())))
    }

    fn location(&mut self, frame: &Frame) -> i32 {
        let mut mapping = pb::Mapping::default();
        if let Some(library) = &frame.library {
            mapping.file = self.string(&library.path);
            mapping.attributes.extend(self.text_attribute("process.executable.build_id.gnu", &library.build_id));
        }
        let function = pb::Function { name: self.string(&frame.name), file: self.string(&frame.file) };
        let location = pb::Location {
            mapping: self.mappings.index(mapping),
            lines: vec![pb::Line { function: self.functions.index(function), line: frame.line.into() }],
            attributes: self.text_attribute("profile.frame.type", telemetry_type(frame)).into_iter().collect(),
        };
        self.locations.index(location)
    }

    fn thread(&mut self, owner: &Owner) -> Vec<i32> {
        let id = (owner.tid != 0).then(|| self.attribute("thread.id", pb::Value::Number(owner.tid.into())));
        self.text_attribute("thread.name", &owner.thread).into_iter().chain(id).collect()
    }

    fn into_dictionary(self) -> pb::Dictionary {
        pb::Dictionary {
            mappings: self.mappings.entries(),
            locations: self.locations.entries(),
            functions: self.functions.entries(),
            links: vec![pb::Link { trace_id: vec![0; 16], span_id: vec![0; 8] }],
            strings: self.strings.entries(),
            attributes: self.attributes.entries(),
            stacks: self.stacks.entries(),
        }
    }
}

fn resource(window: &Window) -> pb::Resource {
    let mut attributes = indexmap::IndexMap::new();
    for (label, text) in window.labels() {
        let value =
            text.parse().ok().filter(|_| label == "pid").map_or(pb::Value::Text(text.into()), pb::Value::Number);
        match RESOURCE_KEYS.iter().find(|(own, _)| *own == label) {
            Some((_, key)) => drop(attributes.entry(*key).or_insert(value)),
            None => drop(attributes.insert(label, value)),
        }
    }
    let pair =
        |(key, value): (&str, _)| pb::KeyValue { key: key.into(), value: Some(pb::AnyValue { value: Some(value) }) };
    pb::Resource { attributes: attributes.into_iter().map(pair).collect() }
}

/// It is gzipped.
pub fn request(window: &Window) -> Result<Vec<u8>> {
    let (profile, mut tables) = (window.profile()?, Tables::default());
    let locations: Vec<i32> = profile.frames.iter().map(|frame| tables.location(frame)).collect();
    let threads: Vec<Vec<i32>> = profile.owners.iter().map(|owner| tables.thread(owner)).collect();
    let (mut samples, mut frames) = (Vec::new(), Vec::new());
    for (key, weight) in &profile.weights {
        profile.stacks.read(key.stack, &mut frames);
        let stack = pb::Stack { locations: frames.iter().rev().map(|frame| locations[*frame as usize]).collect() };
        let attributes = threads[key.owner as usize].clone();
        samples.push(pb::Sample { stack: tables.stacks.index(stack), attributes, values: vec![*weight as i64] });
    }
    let metric = &profile.metrics[0];
    let value_type = Some(pb::ValueType { name: tables.string(&metric.name), unit: tables.string(&metric.unit) });
    let start = profile.start_since_epoch().unwrap_or_default();
    let new = pb::Profile {
        sample_type: value_type,
        samples,
        time_nanos: start.as_nanos() as u64,
        duration_nanos: profile.duration.as_nanos() as u64,
        period_type: value_type,
        period: metric.period.unwrap_or(1) as i64,
        // A window that is sent again has the same.
        id: twox_hash::XxHash3_128::oneshot(&window.body).to_be_bytes().into(),
    };
    let scope = pb::Scope { name: "stackweave".into(), version: env!("CARGO_PKG_VERSION").into() };
    let scopes = vec![pb::ScopeProfiles { scope: Some(scope), profiles: vec![new] }];
    let resources = vec![pb::ResourceProfiles { resource: Some(resource(window)), scopes }];
    let mut body = GzEncoder::new(Vec::new(), Compression::fast());
    body.write_all(&pb::Request { resources, dictionary: Some(tables.into_dictionary()) }.encode_to_vec())?;
    Ok(body.finish()?)
}

/// Why a server that has answered with success has not taken the profile after all.
pub fn rejection(answer: &[u8]) -> Option<String> {
    let partial = pb::Response::decode(answer).ok()?.partial_success?;
    (partial.rejected > 0).then_some(partial.reason)
}
