"""The part of `habana_frameworks` that we and our dependencies call. It offers no name that the vendor lacks."""
