//! Stripe arithmetic against a model that places one byte at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use plait_proto::{
    Component, ComponentPlan, EOF, Layout, LayoutError, LayoutPlan, MAX_COMPONENTS, MAX_FILE_BYTES,
    MAX_STRIPE_BYTES, MAX_STRIPES, STRIPE_GRAIN_BYTES as GRAIN, Spread, StripeId, TargetId, codec,
};
use proptest::collection::vec;
use proptest::prelude::*;

fn component(end: u64, stripe_bytes: u64, width: u32) -> Component {
    let targets = (0..width).map(|index| TargetId(width - index)).collect();
    Component { end, stripe_bytes, targets, pool: None }
}

/// Layouts from the length, stripe size (both in grains) and width of each component.
fn layouts(part: impl Strategy<Value = (u64, u64, u32)>) -> impl Strategy<Value = Layout> {
    vec(part, 1..=MAX_COMPONENTS).prop_map(|parts| {
        let mut end = 0;
        let mut components = Vec::new();
        for (length, unit, width) in parts {
            end += length * GRAIN;
            components.push(component(end, unit * GRAIN, width));
        }
        components.last_mut().unwrap().end = EOF;
        components.try_into().unwrap()
    })
}

fn small_layouts() -> impl Strategy<Value = Layout> {
    layouts((1..6_u64, 1..4_u64, 1..5_u32))
}

fn any_layouts() -> impl Strategy<Value = Layout> {
    let largest = MAX_STRIPE_BYTES / GRAIN;
    layouts((
        prop_oneof![1..20_u64, 1..1_u64 << 44],
        prop_oneof![1..20_u64, 1..=largest, Just(largest)],
        prop_oneof![8 => 1..9_u32, 1 => Just(MAX_STRIPES.into())],
    ))
}

/// Mostly at or beside the edge of a grain, where the mistakes are.
fn offsets(grains: u64) -> impl Strategy<Value = u64> {
    let within = prop_oneof![Just(0), Just(1), Just(GRAIN - 1), 0..GRAIN];
    (0..grains, within).prop_map(|(grain, within)| grain * GRAIN + within)
}

fn any_offsets() -> impl Strategy<Value = u64> {
    let from_end = offsets(100).prop_map(|back| MAX_FILE_BYTES - back);
    prop_oneof![offsets(100), offsets(1 << 47), from_end]
}

/// Where the byte at `offset` lives, by the definition and in numbers that cannot overflow.
fn place(layout: &Layout, offset: u64) -> (StripeId, TargetId, u64) {
    let mut components = layout.components().iter().enumerate();
    let (component, part) = components.find(|(_, part)| offset < part.end).unwrap();
    let (unit_bytes, width) = (u128::from(part.stripe_bytes), part.targets.len() as u128);
    let (unit, within) = (u128::from(offset) / unit_bytes, u128::from(offset) % unit_bytes);
    let id = StripeId { component: component as u8, index: (unit % width) as u16 };
    let object_offset = (unit / width * unit_bytes + within).try_into().unwrap();
    (id, part.targets[usize::from(id.index)], object_offset)
}

/// Deals the bytes below `range.end` out like cards, with no division, and notes where those of
/// `range` went.
fn deal(layout: &Layout, range: Range<u64>) -> BTreeMap<StripeId, Range<u64>> {
    let mut spans = BTreeMap::new();
    let mut start = 0;
    for (component, part) in layout.components().iter().enumerate() {
        let mut hands: Vec<(u64, Option<Range<u64>>)> = vec![(0, None); part.targets.len()];
        let (mut index, mut left) = (0, part.stripe_bytes);
        for offset in 0..part.end.min(range.end) {
            let (length, span) = &mut hands[index];
            if offset >= start.max(range.start) {
                span.get_or_insert(*length..*length).end += 1;
            }
            (*length, left) = (*length + 1, left - 1);
            if left == 0 {
                index = if index + 1 == hands.len() { 0 } else { index + 1 };
                left = part.stripe_bytes;
            }
        }
        for (index, (_, span)) in hands.into_iter().enumerate() {
            let id = StripeId { component: component as u8, index: index as u16 };
            spans.extend(span.map(|span| (id, span)));
        }
        start = part.end;
    }
    spans
}

fn spans_of_pieces(layout: &Layout, range: Range<u64>) -> BTreeMap<StripeId, Range<u64>> {
    let mut spans = BTreeMap::new();
    for piece in layout.pieces(range) {
        let span = spans.entry(piece.stripe.id).or_insert(piece.object_offset..piece.object_offset);
        assert_eq!(span.end, piece.object_offset, "an object's part has a gap");
        span.end += piece.file.end - piece.file.start;
    }
    spans
}

fn spans(layout: &Layout, range: Range<u64>) -> BTreeMap<StripeId, Range<u64>> {
    layout.spans(range).map(|(stripe, span)| (stripe.id, span)).collect()
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn spans_and_pieces_are_where_the_bytes_were_dealt(
        layout in small_layouts(), start in offsets(20), length in offsets(12),
    ) {
        let range = start..start + length;
        let dealt = deal(&layout, range.clone());
        prop_assert_eq!(&spans(&layout, range.clone()), &dealt);
        prop_assert_eq!(&spans_of_pieces(&layout, range), &dealt);
    }

    #[test]
    fn lengths_are_what_was_dealt(layout in small_layouts(), size in offsets(30)) {
        let dealt = deal(&layout, 0..size);
        for stripe in layout.stripes() {
            let expected = dealt.get(&stripe.id).map_or(0, |span| span.end);
            prop_assert_eq!(stripe.length_at(size), expected);
        }
    }

    #[test]
    fn pieces_tile_a_range_anywhere_in_a_file(
        layout in any_layouts(), start in any_offsets(), length in offsets(60),
    ) {
        let range = start..(start + length).min(MAX_FILE_BYTES);
        let mut next = start;
        for piece in layout.pieces(range.clone()) {
            prop_assert!(piece.file.start == next && piece.file.end > next);
            for offset in [next, next.midpoint(piece.file.end), piece.file.end - 1] {
                let object_offset = piece.object_offset + (offset - next);
                let found = (piece.stripe.id, piece.stripe.target, object_offset);
                prop_assert_eq!(found, place(&layout, offset));
                prop_assert_eq!(layout.stripe_at(offset), piece.stripe);
                prop_assert_eq!(piece.stripe.file_offset(object_offset), offset);
                prop_assert_eq!(piece.stripe.file_size(object_offset + 1), offset + 1);
            }
            next = piece.file.end;
        }
        prop_assert_eq!(next, range.end);
        prop_assert_eq!(spans(&layout, range.clone()), spans_of_pieces(&layout, range));
    }

    #[test]
    fn the_lengths_of_the_objects_give_the_size_back(
        layout in any_layouts(), size in any_offsets(),
    ) {
        let mut largest = 0;
        for stripe in layout.stripes() {
            let length = stripe.length_at(size);
            let least = stripe.file_size(length);
            prop_assert_eq!(stripe.length_at(least), length);
            prop_assert!(length == 0 || stripe.length_at(least - 1) < length);
            largest = largest.max(least);
        }
        prop_assert_eq!(largest, size);
        let held: u64 = layout.spans(0..size).map(|(_, span)| span.end - span.start).sum();
        prop_assert_eq!(held, size);
    }

    /// Lengths come from object servers, and offsets from users.
    #[test]
    fn no_number_overflows(
        layout in any_layouts(),
        wild in prop_oneof![any::<u64>(), any_offsets(), offsets(9).prop_map(|n| u64::MAX - n)],
        other: u64,
    ) {
        for stripe in layout.stripes() {
            prop_assert!(stripe.file_size(wild) <= MAX_FILE_BYTES);
            prop_assert!(stripe.file_offset(wild / 2) <= stripe.file_offset(wild));
            prop_assert!(stripe.length_at(wild) <= wild);
            prop_assert!(other > wild || stripe.span(wild..other).is_empty());
        }
        prop_assert!(layout.pieces(wild..u64::MAX).take(200).all(|piece| !piece.file.is_empty()));
    }

    #[test]
    fn a_layout_survives_encoding(layout in any_layouts()) {
        prop_assert_eq!(codec::decode::<Layout>(&codec::encode(&layout).unwrap()).unwrap(), layout);
    }
}

#[test]
fn invalid_layouts_cannot_be_made_decoded_or_planned() {
    use LayoutError::{ComponentCount, ComponentEnd, NoLastComponent, StripeCount, StripeSize};
    let ending = |ends: &[u64]| ends.iter().map(|&end| component(end, GRAIN, 1)).collect();
    let sized = |bytes| (vec![component(EOF, bytes, 1)], StripeSize(bytes));
    let too_many: Vec<_> = (1..=MAX_COMPONENTS as u64).map(|n| n * GRAIN).chain([EOF]).collect();
    for (components, error) in [
        (ending(&[]), ComponentCount),
        (ending(&too_many), ComponentCount),
        sized(0),
        sized(GRAIN + 4096),
        sized(MAX_STRIPE_BYTES + GRAIN),
        (vec![component(EOF, GRAIN, 0)], StripeCount),
        (vec![component(EOF, GRAIN, u32::from(MAX_STRIPES) + 1)], StripeCount),
        (ending(&[0, EOF]), ComponentEnd(0)),
        (ending(&[GRAIN + 1, EOF]), ComponentEnd(GRAIN + 1)),
        (ending(&[2 * GRAIN, GRAIN, EOF]), ComponentEnd(GRAIN)),
        (ending(&[EOF, EOF]), ComponentEnd(EOF)),
        (ending(&[GRAIN]), NoLastComponent),
    ] {
        assert!(codec::decode::<Layout>(&codec::encode(&components).unwrap()).is_err());
        assert_eq!(plan(components.clone()).validate().as_ref(), Err(&error));
        assert_eq!(Layout::try_from(components), Err(error));
    }
    let targets = [3, 1, 3].map(TargetId).into();
    let repeated = plan(vec![Component { targets, ..component(EOF, GRAIN, 1) }]);
    assert_eq!(repeated.validate(), Err(LayoutError::RepeatedTarget(TargetId(3))));
    assert_eq!(LayoutPlan::default().validate(), Ok(()));
}

fn plan(components: Vec<Component>) -> LayoutPlan {
    let plan = |Component { end, stripe_bytes, targets, pool }| ComponentPlan {
        end,
        stripe_bytes,
        spread: Spread::Targets(targets),
        pool,
    };
    LayoutPlan { components: components.into_iter().map(plan).collect() }
}
