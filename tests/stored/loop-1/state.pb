J
the number of parameters6J'
parameter 00.weight, float32 [9, 4]J"
parameter 10.bias, float32 [9]J'
parameter 22.weight, float32 [7, 9]J"
parameter 32.bias, float32 [7]J'
parameter 44.weight, float32 [3, 7]J"
parameter 54.bias, float32 [3]J
the optimizerAdamX‚€€8