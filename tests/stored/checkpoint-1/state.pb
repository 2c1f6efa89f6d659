
2





:BpW5íäö?£\Ÿöñö?×F?ù§Aö?B
loss×F?ù§Aö?
 (!B
	grad_norm`¦&gHá?
 (!B
lr{®Gáz„?
 (!B
val_loss¯þphQ÷?(B
val_accuracy:¤&oeß?(J
model.pluginmlpJ

model.losscross_entropyJ
model.sizes[13, 29, 17, 5]J0
the model's tensor 0layers.0.weight [29, 13]J*
the model's tensor 1layers.0.bias [29]J0
the model's tensor 2layers.1.weight [17, 29]J*
the model's tensor 3layers.1.bias [17]J/
the model's tensor 4layers.2.weight [5, 17]J)
the model's tensor 5layers.2.bias [5]J:

data.train,203 samples with the digest 642f7d16ddac6209J#
data.normalize{mean: 0, std: 1}J

data.shard	by_sampleJ
data.shufflefalseJ/
*the count of lanes (workers, with by_file)1J
trainer.batch_size32J
trainer.seed0J
optimizer.nameadamwX‚€€P