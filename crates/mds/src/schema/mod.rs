//! The types that the store and its backups hold, apart from those that the code and the wire use.
//!
//! A stored type is made of numbers, strings and other stored types, so a change to a message
//! cannot change a stored byte: it breaks the conversion here instead. A stored type that has been
//! released never changes. Its successor gets a new record version and a step in
//! [`upgrade`](crate::upgrade), and an enum may gain variants only at its end.

pub(crate) mod backup;
pub(crate) mod inodes;
pub(crate) mod server;

use std::sync::Arc;
use std::time::Duration;

use plait_proto::{FsId, Generation, Ino, Name, SessionId, Stamp, TargetId, TargetUuid};
use serde_bytes::ByteBuf;

/// The form in which an `L` is stored.
pub(crate) trait Stored<L>: Sized {
    fn of(live: &L) -> Self;

    /// `None` if no `L` is stored like this.
    fn live(self) -> Option<L>;
}

/// Declares a stored struct with the fields of a live one, in the order of their bytes. A field
/// after `without` is not stored, and is read as its default.
macro_rules! stored_struct {
    ($name:ident for $($live:ident)::+ { $($field:ident: $form:ty),* $(,)? } $(without $transient:ident)?) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(crate) struct $name {
            $($field: $form),*
        }

        impl Stored<$($live)::+> for $name {
            fn of($($live)::+ { $($field,)* $($transient: _)? }: &$($live)::+) -> Self {
                Self { $($field: Stored::of($field)),* }
            }

            fn live(self) -> Option<$($live)::+> {
                Some($($live)::+ { $($field: self.$field.live()?,)* $($transient: Default::default())? })
            }
        }
    };
}

/// Declares a stored enum with the variants of a live one, in the order of their numbers.
macro_rules! stored_enum {
    ($name:ident for $live:ty { $(
        $variant:ident $(($($part:ident: $part_form:ty),*))? $({ $($field:ident: $form:ty),* $(,)? })?
    ),* $(,)? }) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub(crate) enum $name {
            $($variant $(($($part_form),*))? $({ $($field: $form),* })?),*
        }

        const _: () = {
            type Live = $live;

            impl Stored<Live> for $name {
                fn of(live: &Live) -> Self {
                    match live {$(
                        Live::$variant $(($($part),*))? $({ $($field),* })? => Self::$variant
                            $(($(Stored::of($part)),*))? $({ $($field: Stored::of($field)),* })?,
                    )*}
                }

                fn live(self) -> Option<Live> {
                    Some(match self {$(
                        Self::$variant $(($($part),*))? $({ $($field),* })? => Live::$variant
                            $(($($part.live()?),*))? $({ $($field: $field.live()?),* })?,
                    )*})
                }
            }
        };
    };
}

/// Stores a wrapper as what it wraps.
macro_rules! stored_inner {
    ($($live:ident: $form:ty),* $(,)?) => {$(
        impl Stored<$live> for $form {
            fn of(live: &$live) -> Self {
                Stored::of(&live.0)
            }

            fn live(self) -> Option<$live> {
                Stored::live(self).map($live)
            }
        }
    )*};
}

macro_rules! stored_as_it_is {
    ($($plain:ty),*) => {$(
        impl Stored<$plain> for $plain {
            fn of(live: &$plain) -> Self {
                live.to_owned()
            }

            fn live(self) -> Option<$plain> {
                Some(self)
            }
        }
    )*};
}

use {stored_enum, stored_inner, stored_struct};

stored_as_it_is!(bool, u8, u16, u32, u64, i64, [u8; 16], String, ByteBuf, Duration);
stored_inner!(Ino: u64, Generation: u64, SessionId: u64, Stamp: u64, TargetId: u32);
stored_inner!(FsId: [u8; 16], TargetUuid: [u8; 16]);

impl Stored<Vec<u8>> for ByteBuf {
    fn of(live: &Vec<u8>) -> Self {
        live.clone().into()
    }

    fn live(self) -> Option<Vec<u8>> {
        Some(self.into_vec())
    }
}

impl Stored<Name> for ByteBuf {
    fn of(live: &Name) -> Self {
        live.as_bytes().to_vec().into()
    }

    fn live(self) -> Option<Name> {
        Name::try_from(self).ok()
    }
}

impl<L, S: Stored<L>> Stored<Option<L>> for Option<S> {
    fn of(live: &Option<L>) -> Self {
        live.as_ref().map(S::of)
    }

    fn live(self) -> Option<Option<L>> {
        self.map_or(Some(None), |stored| stored.live().map(Some))
    }
}

impl<L, S: Stored<L>> Stored<Vec<L>> for Vec<S> {
    fn of(live: &Vec<L>) -> Self {
        live.iter().map(S::of).collect()
    }

    fn live(self) -> Option<Vec<L>> {
        self.into_iter().map(S::live).collect()
    }
}

impl<L, S: Stored<L>> Stored<Arc<L>> for S {
    fn of(live: &Arc<L>) -> Self {
        <S as Stored<L>>::of(live)
    }

    fn live(self) -> Option<Arc<L>> {
        <S as Stored<L>>::live(self).map(Arc::new)
    }
}
