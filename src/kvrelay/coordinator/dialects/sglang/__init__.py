"""The dialect of SGLang's servers."""
