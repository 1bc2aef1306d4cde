//! Stripe arithmetic: which object holds which byte of a file.
//!
//! Every component counts its stripe units from the start of the file, not from its own start,
//! so units stay aligned to file offsets; the objects of later components begin with a hole.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::plan::validate_shape;
use crate::{LayoutError, StripeId, TargetId};

/// File offsets are signed in the kernel.
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;

/// The bytes of a file up to `end` that no earlier component has, dealt out over `targets`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Component {
    pub end: u64,
    pub stripe_bytes: u64,
    pub targets: Vec<TargetId>,
    pub pool: Option<String>,
}

/// A file's components. Valid by construction, also when decoded.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<Component>")]
pub struct Layout(Vec<Component>);

/// One object's share of a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stripe {
    pub id: StripeId,
    pub target: TargetId,
    start: u64,
    end: u64,
    unit_bytes: u64,
    width: u64,
}

/// Bytes that are contiguous both in the file and in one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub stripe: Stripe,
    pub file: Range<u64>,
    pub object_offset: u64,
}

impl TryFrom<Vec<Component>> for Layout {
    type Error = LayoutError;

    fn try_from(components: Vec<Component>) -> Result<Self, LayoutError> {
        validate_shape(components.iter().map(|c| (c.end, c.stripe_bytes, c.targets.len())))?;
        Ok(Self(components))
    }
}

impl Layout {
    pub fn components(&self) -> &[Component] {
        &self.0
    }

    fn stripe(&self, component: usize, index: usize) -> Stripe {
        let part = &self.0[component];
        Stripe {
            id: StripeId { component: component as u8, index: index as u16 },
            target: part.targets[index],
            start: component.checked_sub(1).map_or(0, |before| self.0[before].end),
            end: part.end,
            unit_bytes: part.stripe_bytes,
            width: part.targets.len() as u64,
        }
    }

    pub fn stripes(&self) -> impl Iterator<Item = Stripe> {
        self.0.iter().enumerate().flat_map(move |(component, part)| {
            (0..part.targets.len()).map(move |index| self.stripe(component, index))
        })
    }

    /// The stripe that holds the byte at `offset`.
    pub fn stripe_at(&self, offset: u64) -> Stripe {
        let component = self.0.iter().position(|c| offset < c.end).unwrap_or(self.0.len() - 1);
        let part = &self.0[component];
        self.stripe(component, (offset / part.stripe_bytes % part.targets.len() as u64) as usize)
    }

    /// How many components the bytes below `end` are in; one at least.
    pub fn components_for(&self, end: u64) -> u8 {
        self.stripe_at(end.saturating_sub(1)).id.component + 1
    }

    /// Cuts `range` at every stripe unit and component, in file order.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = Piece> {
        let mut start = range.start;
        std::iter::from_fn(move || {
            (start < range.end).then(|| {
                let stripe = self.stripe_at(start);
                let unit_end = start.saturating_add(stripe.unit_bytes - start % stripe.unit_bytes);
                let file = start..unit_end.min(stripe.end).min(range.end);
                start = file.end;
                Piece { stripe, object_offset: stripe.bytes_below(file.start), file }
            })
        })
    }

    /// The objects that hold part of `range`, each with its part, which is always contiguous.
    pub fn spans(&self, range: Range<u64>) -> impl Iterator<Item = (Stripe, Range<u64>)> {
        self.stripes()
            .map(move |stripe| (stripe, stripe.span(range.clone())))
            .filter(|(_, span)| !span.is_empty())
    }
}

impl Stripe {
    /// The object offset of this stripe's first byte at or after `offset`.
    fn bytes_below(&self, offset: u64) -> u64 {
        let row_bytes = self.unit_bytes * self.width;
        let in_row =
            (offset % row_bytes).saturating_sub(self.unit_bytes * u64::from(self.id.index));
        offset / row_bytes * self.unit_bytes + in_row.min(self.unit_bytes)
    }

    /// The part of the object that holds bytes of `range`.
    pub fn span(&self, range: Range<u64>) -> Range<u64> {
        let below = |offset: u64| self.bytes_below(offset.clamp(self.start, self.end));
        below(range.start)..below(range.end.max(range.start))
    }

    /// The longest that the object can be in a file of `size` bytes.
    pub fn length_at(&self, size: u64) -> u64 {
        Some(self.span(0..size)).filter(|span| !span.is_empty()).map_or(0, |span| span.end)
    }

    /// Where the object's byte at `object_offset` lies in the file, at most at the component's end.
    pub fn file_offset(&self, object_offset: u64) -> u64 {
        let unit = (object_offset / self.unit_bytes) * self.width + u64::from(self.id.index);
        let offset = unit.saturating_mul(self.unit_bytes);
        offset.saturating_add(object_offset % self.unit_bytes).min(self.end)
    }

    /// The least size of a file in which the object is `length` bytes long.
    pub fn file_size(&self, length: u64) -> u64 {
        let end = |last| self.file_offset(last).saturating_add(1);
        length.checked_sub(1).map_or(0, end).min(self.end).min(MAX_FILE_BYTES)
    }
}
