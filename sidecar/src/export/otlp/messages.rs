//! The fields that we use of opentelemetry-proto 1.11: `profiles/v1development`, and what that imports.
//!
//! The first entry of each table is empty, so an index of 0 means none.

use prost::{Message, Oneof};

#[derive(Message)]
pub struct Request {
    #[prost(message, repeated, tag = 1)]
    pub resources: Vec<ResourceProfiles>,
    #[prost(message, optional, tag = 2)]
    pub dictionary: Option<Dictionary>,
}

#[derive(Message)]
pub struct Response {
    #[prost(message, optional, tag = 1)]
    pub partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
pub struct PartialSuccess {
    #[prost(int64, tag = 1)]
    pub rejected: i64,
    #[prost(string, tag = 2)]
    pub reason: String,
}

#[derive(Message)]
pub struct Dictionary {
    #[prost(message, repeated, tag = 1)]
    pub mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 2)]
    pub locations: Vec<Location>,
    #[prost(message, repeated, tag = 3)]
    pub functions: Vec<Function>,
    #[prost(message, repeated, tag = 4)]
    pub links: Vec<Link>,
    #[prost(string, repeated, tag = 5)]
    pub strings: Vec<String>,
    #[prost(message, repeated, tag = 6)]
    pub attributes: Vec<Attribute>,
    #[prost(message, repeated, tag = 7)]
    pub stacks: Vec<Stack>,
}

#[derive(Message)]
pub struct ResourceProfiles {
    #[prost(message, optional, tag = 1)]
    pub resource: Option<Resource>,
    #[prost(message, repeated, tag = 2)]
    pub scopes: Vec<ScopeProfiles>,
}

#[derive(Message)]
pub struct Resource {
    #[prost(message, repeated, tag = 1)]
    pub attributes: Vec<KeyValue>,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(message, optional, tag = 2)]
    pub value: Option<AnyValue>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct AnyValue {
    #[prost(oneof = "Value", tags = "1, 3")]
    pub value: Option<Value>,
}

#[derive(PartialEq, Eq, Hash, Oneof)]
pub enum Value {
    #[prost(string, tag = 1)]
    Text(String),
    #[prost(int64, tag = 3)]
    Number(i64),
}

#[derive(Message)]
pub struct ScopeProfiles {
    #[prost(message, optional, tag = 1)]
    pub scope: Option<Scope>,
    #[prost(message, repeated, tag = 2)]
    pub profiles: Vec<Profile>,
}

#[derive(Message)]
pub struct Scope {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub version: String,
}

#[derive(Message)]
pub struct Profile {
    #[prost(message, optional, tag = 1)]
    pub sample_type: Option<ValueType>,
    #[prost(message, repeated, tag = 2)]
    pub samples: Vec<Sample>,
    #[prost(fixed64, tag = 3)]
    pub time_nanos: u64,
    #[prost(uint64, tag = 4)]
    pub duration_nanos: u64,
    #[prost(message, optional, tag = 5)]
    pub period_type: Option<ValueType>,
    #[prost(int64, tag = 6)]
    pub period: i64,
    #[prost(bytes, tag = 7)]
    pub id: Vec<u8>,
}

#[derive(Clone, Copy, Message)]
pub struct ValueType {
    #[prost(int32, tag = 1)]
    pub name: i32,
    #[prost(int32, tag = 2)]
    pub unit: i32,
}

#[derive(Message)]
pub struct Sample {
    #[prost(int32, tag = 1)]
    pub stack: i32,
    #[prost(int32, repeated, tag = 2)]
    pub attributes: Vec<i32>,
    #[prost(int64, repeated, tag = 4)]
    pub values: Vec<i64>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Mapping {
    #[prost(int32, tag = 4)]
    pub file: i32,
    #[prost(int32, repeated, tag = 5)]
    pub attributes: Vec<i32>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Location {
    #[prost(int32, tag = 1)]
    pub mapping: i32,
    #[prost(message, repeated, tag = 3)]
    pub lines: Vec<Line>,
    #[prost(int32, repeated, tag = 4)]
    pub attributes: Vec<i32>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Line {
    #[prost(int32, tag = 1)]
    pub function: i32,
    #[prost(int64, tag = 2)]
    pub line: i64,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Function {
    #[prost(int32, tag = 1)]
    pub name: i32,
    #[prost(int32, tag = 3)]
    pub file: i32,
}

#[derive(Message)]
pub struct Link {
    #[prost(bytes, tag = 1)]
    pub trace_id: Vec<u8>,
    #[prost(bytes, tag = 2)]
    pub span_id: Vec<u8>,
}

#[derive(PartialEq, Eq, Hash, Message)]
pub struct Attribute {
    #[prost(int32, tag = 1)]
    pub key: i32,
    #[prost(message, optional, tag = 2)]
    pub value: Option<AnyValue>,
}

/// Innermost first.
#[derive(PartialEq, Eq, Hash, Message)]
pub struct Stack {
    #[prost(int32, repeated, tag = 1)]
    pub locations: Vec<i32>,
}
