bundle(recurrent recurrent/recurrent.cu)
