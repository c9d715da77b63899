bundle(chunked chunked/chunked.cu)
