//! Reads config values with the parsers that flags use, so that errors keep their line.

use std::fmt;

use anyhow::Result;
use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};

/// Declares functions for `deserialize_with`, as `name: Type = one(parser);` or `list(parser)`.
macro_rules! readers {
    ($($name:ident: $type:ty = $how:ident($parse:expr);)*) => {$(
        fn $name<'de, D: serde::Deserializer<'de>>(from: D) -> Result<$type, D::Error> {
            $how(from, $parse)
        }
    )*};
}
pub(super) use readers;

type Parser<T> = fn(&str) -> Result<T>;

/// A string or a number.
pub(super) fn one<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: Parser<T>,
) -> Result<Option<T>, D::Error> {
    One(parse).deserialize(from).map(Some)
}

/// A list, or its only item.
pub(super) fn list<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: Parser<T>,
) -> Result<Vec<T>, D::Error> {
    from.deserialize_any(List(parse))
}

struct One<T>(Parser<T>);

impl<'de, T> DeserializeSeed<'de> for One<T> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<T, D::Error> {
        from.deserialize_any(self)
    }
}

impl<T> Visitor<'_> for One<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("one value, in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(|error| E::custom(format_args!("{error:#}")))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&format!("{number:?}"))
    }
}

struct List<T>(Parser<T>);

impl<'de, T> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a list like ["a", "b"]"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        One(self.0).visit_str(text).map(|item| vec![item])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(One(self.0)).transpose()).collect()
    }
}
