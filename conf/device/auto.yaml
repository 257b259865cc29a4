name: auto
each_present: [cpu, cuda, rocm]
