//! Cuts a window into requests that a server takes.
//!
//! Pyroscope's default limits (pkg/validation/limits.go) are 16,000 stacks, and a burst of 2 MB before compression: a
//! larger profile gets 429 for ever. gRPC, by which a Collector passes OTLP on, takes 4 MB.

use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::spool::Window;
use crate::core::format::{Format, Style};
use crate::core::profile::{Frame, FrameId, Profile};

const MAX_STACKS: usize = 15_000;
const MAX_BYTES: usize = 1 << 20;
/// No less than pprof takes for each, besides strings.
const BYTES_OF_SAMPLE: usize = 64;
const BYTES_OF_CALL: usize = 3;
const BYTES_OF_FRAME: usize = 64;

fn size_of(frame: &Frame) -> usize {
    let library = frame.library.as_ref().map_or(0, |library| library.path.len() + library.build_id.len());
    BYTES_OF_FRAME + 2 * frame.name.len() + frame.file.len() + library
}

#[derive(Default)]
struct Piece {
    profile: Profile,
    /// Its own for the whole's.
    frames: FxHashMap<FrameId, FrameId>,
    bytes: usize,
}

fn cut(whole: &Profile) -> Vec<Profile> {
    let (mut pieces, mut piece, mut stack) = (Vec::new(), Piece::default(), Vec::new());
    for (key, weight) in &whole.weights {
        if piece.bytes >= MAX_BYTES || piece.profile.weights.len() >= MAX_STACKS {
            pieces.push(std::mem::take(&mut piece).profile);
        }
        whole.stacks.read(key.stack, &mut stack);
        piece.bytes += BYTES_OF_SAMPLE + BYTES_OF_CALL * stack.len();
        for id in &mut stack {
            let frame = &whole.frames[*id as usize];
            *id = *piece.frames.entry(*id).or_insert_with(|| {
                piece.bytes += size_of(frame);
                piece.profile.frame(frame.clone())
            });
        }
        let owner = piece.profile.owner(whole.owners[key.owner as usize].clone());
        piece.profile.add(key.metric, owner, &stack, *weight, None);
    }
    pieces.push(piece.profile);
    pieces
}

/// `None` if it fits as it is.
pub fn of(window: &Window) -> Result<Option<Vec<Window>>> {
    let whole = window.profile()?;
    let pieces = cut(&whole);
    if pieces.len() == 1 {
        return Ok(None);
    }
    let mut windows = Vec::new();
    for (piece, number) in pieces.into_iter().zip(0..) {
        // Pyroscope takes a series' profiles of one millisecond for replicas of each other.
        let start = whole.start.and_then(|start| start.checked_add(Duration::from_millis(number)));
        let piece = Profile { metrics: whole.metrics.clone(), start, duration: whole.duration, ..piece };
        let mut body = Vec::new();
        Format::Pprof.write(&piece, None, &Style::default(), &mut body)?;
        windows.push(Window { name: window.name.clone(), body, ..*window });
    }
    Ok(Some(windows))
}
