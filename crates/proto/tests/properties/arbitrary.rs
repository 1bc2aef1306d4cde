//! A random valid value of any message type, made by answering its `Deserialize` at random. So
//! a new field or variant is covered without a change here.

use std::any::type_name;

use plait_proto::{EOF, STRIPE_GRAIN_BYTES};
use serde::de::value::{Error, U32Deserializer};
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

pub(crate) fn arbitrary<T: DeserializeOwned>(random: &mut fastrand::Rng) -> T {
    Style { full: false, inos: &[] }.make(random).0
}

#[derive(Clone, Copy)]
pub(crate) struct Style<'a> {
    /// Shows every field: no `None`, one item in each list, and plain text.
    pub(crate) full: bool,
    /// The inodes to name, if not any.
    pub(crate) inos: &'a [u64],
}

impl Style<'_> {
    /// A value, and the variants in it as `Enum::Variant`.
    pub(crate) fn make<T: DeserializeOwned>(self, random: &mut fastrand::Rng) -> (T, Vec<String>) {
        let (planned, variants) = Default::default();
        let mut source = Source { random, style: self, variants, planned, components_left: 0 };
        let value = T::deserialize(&mut source);
        (value.unwrap_or_else(|error| panic!("{}: {error}", type_name::<T>())), source.variants)
    }
}

struct Source<'a> {
    random: &'a mut fastrand::Rng,
    style: Style<'a>,
    variants: Vec<String>,
    /// The next numbers and lengths, last first, where a layout's rules leave little choice.
    planned: Vec<u64>,
    components_left: u64,
}

impl Source<'_> {
    /// Of any magnitude, and often at a limit.
    fn number(&mut self) -> u64 {
        self.planned.pop().unwrap_or_else(|| match self.random.u8(..8) {
            0 => u64::MAX,
            _ => self.random.u64(..) >> self.random.u32(..64),
        })
    }

    /// Good as a name too.
    fn text(&mut self) -> String {
        let letters = if self.style.full { 'a'..='z' } else { '0'..='\u{2fff}' };
        (0..self.random.usize(1..12)).map(|_| self.random.char(letters.clone())).collect()
    }

    fn length(&mut self) -> u64 {
        if self.style.full { 1 } else { self.random.u64(..4) }
    }
}

/// With how many are left, or for an enum, its variant.
struct Items<'a, 'b>(&'a mut Source<'b>, u64);

macro_rules! numbers {
    ($($method:ident $visit:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.number() as _)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Source<'_> {
    type Error = Error;

    numbers! {
        deserialize_u8 visit_u8 deserialize_u16 visit_u16 deserialize_u32 visit_u32
        deserialize_u64 visit_u64 deserialize_i32 visit_i32 deserialize_i64 visit_i64
    }

    serde::forward_to_deserialize_any!(i8 i16 f32 f64 char identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        panic!("no message had a {} before; add it here", type_name::<V::Value>())
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.random.bool())
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.text())
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_byte_buf(self.text().into())
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.style.full || self.random.bool() {
            visitor.visit_some(self)
        } else {
            visitor.visit_none()
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == "Ino" {
            self.planned.extend(self.random.choice(self.style.inos));
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut length = self.planned.pop().unwrap_or_else(|| self.length());
        if type_name::<V::Value>() == type_name::<Vec<plait_proto::Component>>() {
            length += 1;
            self.components_left = length;
        }
        visitor.visit_seq(Items(self, length))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let length = self.length();
        visitor.visit_map(Items(self, length))
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_seq(Items(self, length as u64))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match name {
            "Component" => {
                self.components_left -= 1;
                let end =
                    if self.components_left == 0 { EOF } else { 1 << (40 - self.components_left) };
                let stripe_bytes = self.random.u64(1..99) * STRIPE_GRAIN_BYTES;
                self.planned = vec![self.random.u64(1..5), stripe_bytes, end];
            }
            "Duration" => self.planned = vec![self.random.u64(..1_000_000_000), self.number()],
            _ => {}
        }
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &str,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let index = self.random.usize(..variants.len());
        self.variants.push(format!("{name}::{}", variants[index]));
        visitor.visit_enum(Items(self, index as u64))
    }
}

impl<'de> SeqAccess<'de> for Items<'_, '_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }
}

impl<'de> MapAccess<'de> for Items<'_, '_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        seed.deserialize(&mut *self.0)
    }
}

impl<'de> EnumAccess<'de> for Items<'_, '_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), Error> {
        let variant = U32Deserializer::new(self.1 as u32);
        Ok((seed.deserialize(variant)?, self))
    }
}

impl<'de> VariantAccess<'de> for Items<'_, '_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, v: V) -> Result<V::Value, Error> {
        self.0.deserialize_tuple(length, v)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &[&str], v: V) -> Result<V::Value, Error> {
        self.0.deserialize_tuple(fields.len(), v)
    }
}
