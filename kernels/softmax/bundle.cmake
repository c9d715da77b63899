bundle(plain softmax/plain.cu)
bundle(flash softmax/flash.cu)
