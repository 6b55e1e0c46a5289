//! Choices that have the same names in flags, in metadata and in messages.

/// Declares an enum that prints as its names and parses from them.
macro_rules! named {
    ($(#[$meta:meta])* pub enum $type:ident { $($(#[$each:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$each])* $variant,)+
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)+
                })
            }
        }

        impl std::str::FromStr for $type {
            type Err = crate::error::Error;

            fn from_str(text: &str) -> crate::error::Result<Self> {
                match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
                    $($name => Ok(Self::$variant),)+
                    _ => Err(crate::error::error!(
                        InvalidArgument,
                        "`{text}` is not one of {}",
                        [$($name),+].join(", ")
                    )),
                }
            }
        }
    };
}
pub(crate) use named;
