bundle(cosine cosine/cosine.cu)
