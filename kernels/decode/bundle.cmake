bundle(decode decode/decode.cu)
